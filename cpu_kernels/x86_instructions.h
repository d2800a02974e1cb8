// The newer x86 instructions that are written as assembly. scripts/emulated has a file of this name in plain C++.
#pragma once

#include "simd.h"

namespace pallasite {

// GCC copies the sum around the intrinsics of these three, which costs a third of the rate.
INLINE Ints add_byte_quads(Ints sum, Ints w, Ints x) {
#if defined(PALLASITE_AVX512)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#endif
  return sum;
}
INLINE Ints add_short_products(Ints sum, Ints w, Ints x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}
INLINE Floats add_pair_products(Floats sum, Ints w, Ints x) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}

namespace tiles {

template <class Shapes>
INLINE void set_shapes(const Shapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}
// The system then need not save the registers when it puts the thread aside.
inline void release() { asm volatile("tilerelease"); }

// GCC's own intrinsics do not say that they touch memory.
template <int Tile>
INLINE void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Sums, int Inputs, int Weights>
INLINE void add_bfloat16_products() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(Weights), "i"(Inputs), "i"(Sums));
}
template <int Sums, int Inputs, int Weights>
INLINE void add_int8_products() {
  asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(Weights), "i"(Inputs), "i"(Sums));
}

}  // namespace tiles
}  // namespace pallasite
