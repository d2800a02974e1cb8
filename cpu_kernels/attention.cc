// Paged attention: which products serve each type of cache.
#include "attention_loop.h"

#if defined(PALLASITE_BF16)
#include "attention_bfloat16.h"
#endif

namespace pallasite {

void attend(const Attention& a) {
  if (has_pages_of_squares(a)) return attend_to_squares(a);
#if defined(PALLASITE_BF16)
  if (a.format == CacheType::kBfloat16) return attend_to<Bfloat16>(a);
#endif
  with_element(a.format, [&](auto* element) { attend_to<std::remove_pointer_t<decltype(element)>>(a); });
}

}  // namespace pallasite
