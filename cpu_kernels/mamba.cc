// Mamba-2's recurrence. A task is one head of one sequence, whose state stays in the cache from token to token.
#include "mamba.h"

#include <cmath>

#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

constexpr int kVectors = 4;  // of a head's elements at a time, so that the sums of the output do not wait on each other
constexpr int kColumns = kVectors * kLanes;
constexpr int kFetchAhead = 1024;  // floats

// Where one token's inputs and outputs for one head are.
struct HeadRows {
  const float *x, *b, *c, *gate, *raw_step;
  float* y;
};

struct HeadInputs : HeadRows {
  float step, decay, skip;
};

HeadRows rows_of(const Mamba& m, int64_t token, int64_t head) {
  const float* convolved = m.convolved + token * m.channels();
  const float* projected = m.projected + token * (m.inner() + m.channels() + m.heads);
  HeadRows rows;
  rows.x = convolved + head * m.head_size;
  rows.b = convolved + m.inner() + head / (m.heads / m.groups) * m.state_size;
  rows.c = rows.b + m.groups * m.state_size;
  rows.gate = projected + head * m.head_size;
  rows.raw_step = projected + m.inner() + m.channels() + head;
  rows.y = m.y + token * m.inner() + head * m.head_size;
  return rows;
}

void prefetch_rows(const Mamba& m, const HeadRows& rows) {
  prefetch_floats(rows.x, m.head_size);
  prefetch_floats(rows.b, m.state_size);
  prefetch_floats(rows.c, m.state_size);
  prefetch_floats(rows.gate, m.head_size);
  prefetch(rows.raw_step);
  prefetch_floats(rows.y, m.head_size);
}

HeadInputs inputs_of(const Mamba& m, int64_t token, int64_t head, float rate) {
  const HeadRows rows = rows_of(m, token, head);
  const float step = std::clamp(softplus(*rows.raw_step + m.step_bias[head]), m.least_step, m.most_step);
  return {rows, step, std::exp(-rate * step), m.skip[head]};
}

// Updates up to kColumns columns of the state, from `first` on. `from` and `to` may be the same.
template <bool Whole>
void update_columns(const Mamba& m, const HeadInputs& in, int64_t first, const float* from, float* to) {
  const int64_t head_size = m.head_size, state_size = m.state_size;
  const auto left = [&](int vector) { return Whole ? kLanes : head_size - first - vector * kLanes; };
  const float *b = in.b, *c = in.c;
  const Floats decay = splat(in.decay);
  Floats stepped[kVectors], sums[kVectors] = {};
  UNROLLED_FOR (int vector = 0; vector < kVectors; vector++) {
    stepped[vector] = load_first(in.x + first + vector * kLanes, left(vector)) * in.step;
  }
  for (int64_t row = 0; row < state_size; row++) {
    const Floats gain = splat(b[row]), readout = splat(c[row]);
    UNROLLED_FOR (int vector = 0; vector < kVectors; vector++) {
      const int64_t at = row * head_size + first + vector * kLanes;
      if (vector * kLanes * sizeof(float) % kCacheLine == 0) prefetch(from + at + kFetchAhead);
      const Floats state = fma(gain, stepped[vector], load_first(from + at, left(vector)) * decay);
      store_first(to + at, state, left(vector));
      sums[vector] = fma(readout, state, sums[vector]);
    }
  }
  UNROLLED_FOR (int vector = 0; vector < kVectors; vector++) {
    const int64_t at = first + vector * kLanes;
    const Floats gate = load_first(in.gate + at, left(vector));
    const Floats output = fma(load_first(in.x + at, left(vector)), splat(in.skip), sums[vector]);
    store_first(in.y + at, output * (gate * sigmoid(gate)), left(vector));
  }
}

// Each token reads the state where the last one left it, and writes it to its slot, or to scratch if it has none.
void run_head(const Mamba& m, const StateBatch& batch, int64_t sequence, int64_t head) {
  const int64_t floats = m.state_size * m.head_size;
  static thread_local Scratch<float> scratch;
  float* unkept = scratch.take(floats);
  const auto state_in = [&](int32_t slot) {
    return slot == kNoSlot ? unkept : m.slots + (slot * m.heads + head) * floats;
  };
  if (batch.start_slots[sequence] == kNoSlot) std::fill_n(unkept, floats, 0.f);

  const float rate = std::exp(m.log_rates[head]);
  const float* from = state_in(batch.start_slots[sequence]);
  const int64_t end_token = batch.query_starts[sequence + 1];
  for (int64_t token = batch.query_starts[sequence]; token < end_token; token++) {
    if (token + kRowsAhead < end_token) prefetch_rows(m, rows_of(m, token + kRowsAhead, head));
    const HeadInputs in = inputs_of(m, token, head, rate);
    float* to = state_in(batch.token_slots[token]);
    for (int64_t first = 0; first < m.head_size; first += kColumns) {
      const auto update = first + kColumns <= m.head_size ? update_columns<true> : update_columns<false>;
      update(m, in, first, from, to);
    }
    from = to;
  }
}

}  // namespace

void mamba(const Mamba& m, const StateBatch& batch) {
  // Heads come first, so that a long prompt among decoding sequences is shared by all the threads.
  parallel_for(m.heads * batch.sequences,
               [&](int64_t task) { run_head(m, batch, task % batch.sequences, task / batch.sequences); });
}

}  // namespace pallasite
