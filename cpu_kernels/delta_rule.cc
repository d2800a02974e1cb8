// A task is one head of one sequence. It goes token by token, so the bits never depend on where a chunk ends. The
// columns of a state do not affect one another, so a strip of them stays in the nearest cache through all the tokens.
#include "delta_rule.h"

#include <array>
#include <cmath>

#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

constexpr int kStripVectors = 4;
constexpr int64_t kStrip = kStripVectors * kLanes;
constexpr bool kRecallsAhead = kRegisters > 16;  // with fewer, its sums would spill
constexpr float kUnitLengthEps = 1e-6f;

struct Token {
  float query_scale, key_scale;  // which give the query and the key their lengths
  float decay, strength;
};

struct Strip {
  float* start;
  int64_t row_stride;

  float* row(int64_t index) const { return start + index * row_stride; }
};

using StripRow = std::array<Floats, kStripVectors>;

// Those of one strip. A head's last strip may be narrow.
template <bool IsWhole>
struct Columns {
  int64_t first, count;

  INLINE Floats read_part(const float* from, int part) const { return load_first(from + part * kLanes, left(part)); }
  INLINE void write_part(float* to, int part, Floats x) const { store_first(to + part * kLanes, x, left(part)); }
  INLINE int64_t left(int part) const { return IsWhole ? kLanes : count - part * kLanes; }
};

float sum_of_squares(const float* x, int64_t size) {
  Floats sums{};
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats part = load_first(x + at, size - at);
    sums = fma(part, part, sums);
  }
  return sum_lanes(sums);
}

class Head {
 public:
  Head(const DeltaRule& rule, const StateBatch& batch, int64_t sequence, int64_t head)
      : rule_(rule),
        batch_(batch),
        head_(head),
        key_head_(head / (rule.value_heads / rule.key_heads)),
        key_width_(rule.key_heads * rule.key_size),
        value_width_(rule.value_heads * rule.value_size),
        channels_(2 * key_width_ + value_width_),
        first_row_(batch.query_starts[sequence]),
        end_row_(batch.query_starts[sequence + 1]),
        start_slot_(batch.start_slots[sequence]) {}

  void run() const {
    // Strips would read it in pieces too short for the processor to foresee.
    if (start_slot_ != kNoSlot) prefetch_floats(state_in(start_slot_), rule_.key_size * rule_.value_size);
    thread_local Scratch<Token> scratch;
    Token* tokens = scratch.take(end_row_ - first_row_);
    for (int64_t row = first_row_; row < end_row_; row++) {
      if (row + kRowsAhead < end_row_) prefetch_query_and_key(row + kRowsAhead);
      tokens[row - first_row_] = token_at(row);
    }
    for (int64_t first = 0; first < rule_.value_size; first += kStrip) {
      const int64_t count = rule_.value_size - first;
      count >= kStrip ? run_strip<true>(tokens, {first, kStrip}) : run_strip<false>(tokens, {first, count});
    }
    for (int64_t row = first_row_; row < end_row_; row++) {
      if (row + kRowsAhead < end_row_) {
        prefetch_floats(output_gates(row + kRowsAhead), rule_.value_size);
        prefetch_floats(output(row + kRowsAhead), rule_.value_size);
      }
      norm_and_gate(row);
    }
  }

 private:
  const float* query(int64_t row) const { return rule_.qkv + row * channels_ + key_head_ * rule_.key_size; }
  const float* key(int64_t row) const { return query(row) + key_width_; }
  const float* value(int64_t row) const {
    return rule_.qkv + row * channels_ + 2 * key_width_ + head_ * rule_.value_size;
  }
  const float* output_gates(int64_t row) const {
    return rule_.qkvz + row * (channels_ + value_width_) + channels_ + head_ * rule_.value_size;
  }
  float* output(int64_t row) const { return rule_.y + row * value_width_ + head_ * rule_.value_size; }
  float* state_in(int64_t slot) const {
    return rule_.slots + (slot * rule_.value_heads + head_) * rule_.key_size * rule_.value_size;
  }

  void prefetch_query_and_key(int64_t row) const {
    prefetch_floats(query(row), rule_.key_size);
    prefetch_floats(key(row), rule_.key_size);
  }

  Token token_at(int64_t row) const {
    const float* gates = rule_.gates + row * 2 * rule_.value_heads + head_;
    const float step = softplus(gates[rule_.value_heads] + rule_.step_bias[head_]);
    Token token;
    token.query_scale = 1 / std::sqrt((sum_of_squares(query(row), rule_.key_size) + kUnitLengthEps) * rule_.key_size);
    token.key_scale = 1 / std::sqrt(sum_of_squares(key(row), rule_.key_size) + kUnitLengthEps);
    token.decay = std::exp(-std::exp(rule_.log_rates[head_]) * step);
    token.strength = 1 / (1 + std::exp(-gates[0]));
    return token;
  }

  template <bool IsWhole>
  void run_strip(const Token* tokens, Columns<IsWhole> columns) const {
    thread_local Scratch<float> scratch;
    const Strip working{scratch.take(rule_.key_size * kStrip), kStrip};
    const auto strip_in = [&](int32_t slot) {
      return slot == kNoSlot ? working : Strip{state_in(slot) + columns.first, rule_.value_size};
    };
    if (start_slot_ == kNoSlot) std::fill_n(working.start, rule_.key_size * kStrip, 0.f);
    Strip before = strip_in(start_slot_);
    StripRow recalled = {};
    for (int64_t row = first_row_; row < end_row_; row++) {
      if (row + kRowsAhead < end_row_) {
        prefetch_query_and_key(row + kRowsAhead);
        prefetch_floats(value(row + kRowsAhead) + columns.first, kStrip);
        prefetch_floats(output(row + kRowsAhead) + columns.first, kStrip);
      }
      if (row == first_row_ || !kRecallsAhead) recalled = recall(before, key(row), columns);
      const Strip after = strip_in(batch_.token_slots[row]);
      recalled = update(before, after, recalled, tokens[row - first_row_], row, columns);
      before = after;
    }
  }

  template <bool IsWhole>
  INLINE StripRow recall(Strip strip, const float* keys, Columns<IsWhole> columns) const {
    StripRow recalled = {};
    for (int64_t at = 0; at < rule_.key_size; at++) {
      UNROLLED_FOR (int part = 0; part < kStripVectors; part++)
        recalled[part] = fma(splat(keys[at]), columns.read_part(strip.row(at), part), recalled[part]);
    }
    return recalled;
  }

  // Returns what the next token recalls, which saves that token a pass. `after` may be `before`.
  template <bool IsWhole>
  INLINE StripRow update(Strip before, Strip after, StripRow recalled, Token token, int64_t row,
                         Columns<IsWhole> columns) const {
    const float *queries = query(row), *keys = key(row), *next_keys = key(std::min(row + 1, end_row_ - 1));
    StripRow correction, answer = {}, next_recalled = {};
    UNROLLED_FOR (int part = 0; part < kStripVectors; part++) {
      const Floats error =
          columns.read_part(value(row) + columns.first, part) - recalled[part] * (token.decay * token.key_scale);
      correction[part] = error * (token.strength * token.key_scale);
    }
    for (int64_t at = 0, key_size = rule_.key_size; at < key_size; at++) {
      const Floats key_entry = splat(keys[at]), query_entry = splat(queries[at]), next_key_entry = splat(next_keys[at]);
      UNROLLED_FOR (int part = 0; part < kStripVectors; part++) {
        const Floats state = fma(key_entry, correction[part], columns.read_part(before.row(at), part) * token.decay);
        columns.write_part(after.row(at), part, state);
        answer[part] = fma(query_entry, state, answer[part]);
        next_recalled[part] = fma(next_key_entry, state, next_recalled[part]);
      }
    }
    UNROLLED_FOR (int part = 0; part < kStripVectors; part++)
      columns.write_part(output(row) + columns.first, part, answer[part] * token.query_scale);
    return next_recalled;
  }

  void norm_and_gate(int64_t row) const {
    const int64_t size = rule_.value_size;
    const float* gates = output_gates(row);
    float* y = output(row);
    const float inverse = 1 / std::sqrt(sum_of_squares(y, size) / size + rule_.eps);
    for (int64_t at = 0; at < size; at += kLanes) {
      const int64_t left = size - at;
      const Floats gate = load_first(gates + at, left);
      const Floats normed = load_first(y + at, left) * inverse * load_first(rule_.norm_scale + at, left);
      store_first(y + at, normed * (gate * sigmoid(gate)), left);
    }
  }

  const DeltaRule& rule_;
  const StateBatch& batch_;
  const int64_t head_, key_head_, key_width_, value_width_, channels_, first_row_, end_row_;
  const int32_t start_slot_;
};

}  // namespace

void delta_rule(const DeltaRule& rule, const StateBatch& batch) {
  // Sequences vary fastest, so that each thread's stretch of tasks has its share of a long chunk.
  parallel_for(rule.value_heads * batch.sequences,
               [&](int64_t task) { Head(rule, batch, task % batch.sequences, task / batch.sequences).run(); });
}

}  // namespace pallasite
