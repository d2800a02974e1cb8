// A task is one head of one sequence. It goes token by token, so the bits never depend on where a chunk ends. The
// columns of a state do not affect one another, so a strip of them stays in the nearest cache through all the tokens.
#include "delta_rule.h"

#include <cmath>

#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

constexpr int kStripVectors = 4;
constexpr int64_t kStrip = kStripVectors * kLanes;
constexpr float kUnitLengthEps = 1e-6f;

struct Token {
  float query_scale, key_scale;  // which give the query and the key their lengths
  float decay, strength;
};

struct Strip {
  float* start;
  int64_t row_stride;
};

float sum_of_squares(const float* x, int64_t size) {
  Floats sums{};
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats part = load_first(x + at, size - at);
    sums = fma(part, part, sums);
  }
  return sum_lanes(sums);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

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
    if (start_slot_ != kNoSlot) {  // strips would read it in pieces too short for the processor to foresee
      const int64_t size = rule_.key_size * rule_.value_size;
      for (int64_t at = 0; at < size; at += kCacheLine / sizeof(float)) prefetch(state_in(start_slot_) + at);
    }
    thread_local Scratch<Token> scratch;
    Token* tokens = scratch.take(end_row_ - first_row_);
    for (int64_t row = first_row_; row < end_row_; row++) tokens[row - first_row_] = token_at(row);
    int64_t column = 0;
    for (; column + kStrip <= rule_.value_size; column += kStrip) run_strip<true>(tokens, column);
    if (column < rule_.value_size) run_strip<false>(tokens, column);
    for (int64_t row = first_row_; row < end_row_; row++) norm_and_gate(row);
  }

 private:
  const float* query(int64_t row) const { return rule_.qkv + row * channels_ + key_head_ * rule_.key_size; }
  const float* key(int64_t row) const { return query(row) + key_width_; }
  const float* value(int64_t row) const {
    return rule_.qkv + row * channels_ + 2 * key_width_ + head_ * rule_.value_size;
  }
  float* output(int64_t row) const { return rule_.y + row * value_width_ + head_ * rule_.value_size; }
  float* state_in(int64_t slot) const {
    return rule_.slots + (slot * rule_.value_heads + head_) * rule_.key_size * rule_.value_size;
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
  void run_strip(const Token* tokens, int64_t column) const {
    thread_local Scratch<float> scratch;
    const Strip working{scratch.take(rule_.key_size * kStrip), kStrip};
    const auto strip_in = [&](int32_t slot) {
      return slot == kNoSlot ? working : Strip{state_in(slot) + column, rule_.value_size};
    };
    if (start_slot_ == kNoSlot) std::fill_n(working.start, rule_.key_size * kStrip, 0.f);
    Strip before = strip_in(start_slot_);
    for (int64_t row = first_row_; row < end_row_; row++) {
      const Strip after = strip_in(batch_.token_slots[row]);
      update<IsWhole>(before, after, tokens[row - first_row_], row, column);
      before = after;
    }
  }

  // `after` may be `before`.
  template <bool IsWhole>
  INLINE void update(Strip before, Strip after, Token token, int64_t row, int64_t column) const {
    const int64_t width = rule_.value_size - column, key_size = rule_.key_size;
    const auto read_part = [&](const float* from, int part) {
      return load_first(from + part * kLanes, IsWhole ? kLanes : width - part * kLanes);
    };
    const auto write_part = [&](float* to, int part, Floats x) {
      store_first(to + part * kLanes, x, IsWhole ? kLanes : width - part * kLanes);
    };
    const float *queries = query(row), *keys = key(row);

    Floats recalled[kStripVectors] = {};
    for (int64_t at = 0; at < key_size; at++) {
      UNROLLED_FOR (int part = 0; part < kStripVectors; part++) {
        recalled[part] = fma(splat(keys[at]), read_part(before.start + at * before.row_stride, part), recalled[part]);
      }
    }
    Floats correction[kStripVectors], answer[kStripVectors] = {};
    UNROLLED_FOR (int part = 0; part < kStripVectors; part++) {
      const Floats error = read_part(value(row) + column, part) - recalled[part] * (token.decay * token.key_scale);
      correction[part] = error * (token.strength * token.key_scale);
    }
    for (int64_t at = 0; at < key_size; at++) {
      const Floats key_entry = splat(keys[at]), query_entry = splat(queries[at]);
      UNROLLED_FOR (int part = 0; part < kStripVectors; part++) {
        const Floats decayed = read_part(before.start + at * before.row_stride, part) * token.decay;
        const Floats state = fma(key_entry, correction[part], decayed);
        write_part(after.start + at * after.row_stride, part, state);
        answer[part] = fma(query_entry, state, answer[part]);
      }
    }
    UNROLLED_FOR (int part = 0; part < kStripVectors; part++) {
      write_part(output(row) + column, part, answer[part] * token.query_scale);
    }
  }

  void norm_and_gate(int64_t row) const {
    const int64_t size = rule_.value_size;
    const float* gates = rule_.qkvz + row * (channels_ + value_width_) + channels_ + head_ * size;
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
