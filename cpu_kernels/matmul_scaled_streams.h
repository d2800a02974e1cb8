// One row in streams (matmul_streams.h), for the common formats with integer codes that a Scheme describes.
#pragma once

#include "matmul_scaled_sums.h"
#include "matmul_streams.h"

namespace pallasite {

// It expands each scale as it uses it. With the pauses of a Stretch, streams are hardly faster than the Prefetcher.
template <class Codes, class Scales, int Slots = 1>
struct StreamedScaledKernel : PanelKernel {
  using Group = RoundedInputs<Slots>;
  using Sums = SumsOf<Codes, Slots, Scales::kHasOffsets>;
  static constexpr int kBytesFetched = Codes::kStoredBits * kGroup * kPanel / 8 + kCacheLine;  // a line for the scales

  static bool suits(const PackedMatrix& weights) {
    const Scheme& scheme = weights.scheme;
    const bool has_these_codes = weights.format == Codes::kFormat && scheme.code_bits == Codes::kBits;
    return has_these_codes && divide_up(kGroup, scheme.group_size) == Slots && Scales::suits(scheme);
  }

  NOINLINE static void multiply_streams(const Group* x, int64_t groups, const StreamPanels& panels, StreamSums& out) {
    const int64_t bytes_per_group = divide_up(panels[0].end - panels[0].scales, groups);
    const Codes codes(panels[0]);
    Floats sums[kStreams][1][2] = {};
    for (int64_t block = 0, first = 0; first < groups; block++, first += Scales::kGroups) {
      Scales scales[kStreams];
      UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) scales[stream] = Scales(panels[stream], block);
      const int count = std::min<int64_t>(Scales::kGroups, groups - first);
      NEVER_UNROLLED_FOR (int group = 0; group < count; group++, x++) {
        UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) {
          fetch_ahead<kBytesFetched>(panels[stream], first + group, bytes_per_group);
          UNROLLED_FOR (int slot = 0; slot < Slots; slot++) {
            Sums::add_slot(codes.of(panels[stream]), first + group, slot,
                           scales[stream].template of<Slots>(group, slot), afresh(x), sums[stream]);
          }
        }
      }
    }
    std::memcpy(out, sums, sizeof sums);
  }
};

template <class Kernel, class... Others>
Matmul first_that_suits(const PackedMatrix& weights) {
  if (Kernel::suits(weights)) return multiply_in_streams<Kernel>;
  if constexpr (sizeof...(Others) > 0) return first_that_suits<Others...>(weights);
  return nullptr;
}

// Null for the other formats: the rare ones, since each kernel makes the install slower, and codes of under four bits,
// which wait for the cores however they are read.
static inline Matmul streamed_scaled_matmul(const PackedMatrix& weights) {
#if defined(PALLASITE_AVX2)
  using Float16Scales = PlainScales<NumberType::kFloat16>;
  return first_that_suits<StreamedScaledKernel<Fields<4>, Float16Scales>,                            // Q4_0, GPTQ
                          StreamedScaledKernel<Fields<4>, PlainScales<NumberType::kFloat16, true>>,  // AWQ, GPTQ
                          StreamedScaledKernel<Fields<4>, PlainScales<NumberType::kBfloat16>>,  // compressed-tensors
                          StreamedScaledKernel<Fields<4>, PlainScales<NumberType::kBfloat16, true>>,  // the same with
                                                                                                      // zero points
                          StreamedScaledKernel<Fields<4>, BlockScales<true>>,                         // Q4_K
                          StreamedScaledKernel<Fields<5>, Float16Scales>,                             // Q5_0
                          StreamedScaledKernel<Fields<5>, BlockScales<true>>,                         // Q5_K
                          StreamedScaledKernel<Fields<6>, BlockScales<false>, 2>,                     // Q6_K
                          StreamedScaledKernel<SignedBytes, Float16Scales>,                           // Q8_0
                          StreamedScaledKernel<IntegerLevels<5>, PlainScales<NumberType::kE8m0>>,     // MXFP4
                          StreamedScaledKernel<IntegerLevels<5>, PlainScales<NumberType::kE4m3>, 2>,  // NVFP4
                          StreamedScaledKernel<IntegerLevels<8>, PlainScales<NumberType::kFloat32>>,  // NF4
                          StreamedScaledKernel<IntegerLevels<8>, Float16Scales>,                      // IQ4_NL
                          StreamedScaledKernel<IntegerLevels<8>, BlockScales<false>>                  // IQ4_XS
                          >(weights);
#else
  return nullptr;
#endif
}

}  // namespace pallasite
