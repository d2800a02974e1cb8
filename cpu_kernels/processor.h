// How this processor differs from others that run the same build.
#pragma once

namespace pallasite {

extern const bool kIsAmd;
// Or a later one of AMD's.
extern const bool kIsZen5;

}  // namespace pallasite
