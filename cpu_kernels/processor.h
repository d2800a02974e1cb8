// How this processor differs from others that run the same build.
#pragma once

namespace pallasite {

// Zen 5 reads one stream of addresses a quarter faster than eight. The older cores that were timed lose a fifth on one.
extern const bool kPrefersOneStream;

}  // namespace pallasite
