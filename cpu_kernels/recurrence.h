// What the kernels of recurrent mixers share, and their causal convolution.
#pragma once

#include <cmath>
#include <cstdint>

namespace pallasite {

constexpr int32_t kNoSlot = -1;

// A task reads a short piece of each token's row, and those lie too far apart for the processor to foresee.
constexpr int kRowsAhead = 4;

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Where the states of a flat batch come from and go. A slot that one sequence writes, no other reads or writes.
struct StateBatch {
  int64_t sequences;            // the live ones
  const int32_t* query_starts;  // each sequence's first row, then the end of the last
  const int32_t* start_slots;   // of each sequence: the state before its first token, or kNoSlot for zeros
  const int32_t* token_slots;   // of each token: the slot that takes the state after it, or kNoSlot
};

struct Convolution {
  int64_t channels, taps;
  const float* x;  // the first `channels` of each row
  int64_t x_stride;
  const float* weights;  // [channels, taps]
  const float* bias;     // or null
  bool silu;
  float* slots;  // [slots, taps - 1, channels]
  float* y;      // [tokens, channels]
};

void convolve(const Convolution& convolution, const StateBatch& batch);

}  // namespace pallasite
