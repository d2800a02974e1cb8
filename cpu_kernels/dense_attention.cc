// A task is one head. It takes a block of queries at a time, with only the keys that one of them sees.
#include "dense_attention.h"

#include "dense_products.h"
#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

constexpr int64_t kBlockRows = 48;

// Some queries, and the keys that any of them sees, widened to whole panels.
struct Block {
  int64_t first_row, rows, first_key, keys;
};

// One head's arrays, copied side by side and padded with zeros to whole panels.
class Head {
 public:
  Head(const DenseAttention& inputs, int64_t head)
      : in_(inputs),
        head_(head),
        tokens_(round_up(inputs.tokens, kPanel)),
        width_(round_up(inputs.head_size, kPanel)),
        long_stride_(tokens_ + kLanes) {  // rows a power of two apart would share their places in the cache
    static thread_local Scratch<float> scratch;
    free_ = scratch.take(kMostHeadArrays * long_stride_ * width_ + 2 * kBlockRows * long_stride_);
    queries_ = copied(in_.queries, in_.heads);
    keys_transposed_ = transposed_copy(in_.keys);
    weights_ = take(kBlockRows, long_stride_);
  }

  void attend(float* attended) {
    const View values = copied(in_.values, in_.kv_heads), out = take(tokens_, width_);
    for_each_block([&](Block block) {
      weigh(block);
      multiply(weights_, values.from(block.first_key), out.from(block.first_row), block.rows, block.keys, width_,
               Into::kReplace);
    });
    copy_out(out, attended);
  }

  void differentiate(const float* attended_gradient, AttentionGradients out) {
    const View gradient = copied(attended_gradient, in_.heads), keys = copied(in_.keys, in_.kv_heads);
    const View values_transposed = transposed_copy(in_.values), of_scores = take(kBlockRows, long_stride_);
    const View of_queries = take(tokens_, width_), of_keys = zeros(tokens_, width_), of_values = zeros(tokens_, width_);
    for_each_block([&](Block block) {
      const auto [row, rows, key, key_count] = block;
      weigh(block);
      multiply(gradient.from(row), values_transposed.from(0, key), of_scores, rows, in_.head_size, key_count,
               Into::kReplace);
      for (int64_t at = 0; at < rows; at++) through_softmax(weights_.row(at), of_scores.row(at), key_count);
      multiply(of_scores, keys.from(key), of_queries.from(row), rows, key_count, width_, Into::kReplace);
      multiply(of_scores.transposed(), queries_.from(row), of_keys.from(key), key_count, rows, width_, Into::kAdd);
      multiply(weights_.transposed(), gradient.from(row), of_values.from(key), key_count, rows, width_, Into::kAdd);
    });
    copy_out(of_queries, out.queries);
    copy_out(of_keys, out.keys);
    copy_out(of_values, out.values);
  }

 private:
  static constexpr int kMostHeadArrays = 8;  // that `differentiate` and the constructor take together

  template <class Body>
  void for_each_block(Body body) const {
    for (int64_t row = 0; row < in_.tokens; row += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, in_.tokens - row);
      const int64_t oldest = *std::min_element(in_.first_visible + row, in_.first_visible + row + rows);
      const int64_t first_key = std::clamp<int64_t>(oldest, 0, row) / kPanel * kPanel;
      body(Block{row, rows, first_key, round_up(row + rows, kPanel) - first_key});
    }
  }

  // Leaves the softmax of the block's scores in `weights_`.
  void weigh(Block block) {
    multiply(queries_.from(block.first_row), keys_transposed_.from(0, block.first_key), weights_, block.rows,
             in_.head_size, block.keys, Into::kReplace);
    for (int64_t at = 0; at < block.rows; at++) {
      const int64_t token = block.first_row + at;
      softmax(weights_.row(at), block.keys, in_.first_visible[token] - block.first_key, token - block.first_key);
    }
  }

  // Over the scores from `first` to `last`; the others become zero.
  static void softmax(float* scores, int64_t count, int32_t first, int32_t last) {
    const Floats hidden = splat(-1e30f);
    Floats peaks = hidden, totals{};
    for (int32_t at = 0; at < count; at += kLanes) {
      const Ints keys = lane_ids() + at;
      const Floats visible = select((keys >= first) & (keys <= last), load(scores + at), hidden);
      write(scores + at, visible);
      peaks = larger(peaks, visible);
    }
    const float peak = largest_lane(peaks);
    for (int64_t at = 0; at < count; at += kLanes) {
      const Floats odds = exp(load(scores + at) - peak);
      write(scores + at, odds);
      totals += odds;
    }
    const float inverse = 1 / sum_lanes(totals);
    for (int64_t at = 0; at < count; at += kLanes) write(scores + at, load(scores + at) * inverse);
  }

  // Turns the gradient of a row's weights into that of its scores.
  static void through_softmax(const float* weights, float* gradient, int64_t count) {
    Floats sums{};
    for (int64_t at = 0; at < count; at += kLanes) sums = fma(load(weights + at), load(gradient + at), sums);
    const float mean = sum_lanes(sums);
    for (int64_t at = 0; at < count; at += kLanes)
      write(gradient + at, load(weights + at) * (load(gradient + at) - mean));
  }

  View take(int64_t rows, int64_t stride) {
    const View view{free_, stride};
    free_ += rows * stride;
    return view;
  }

  View zeros(int64_t rows, int64_t stride) {
    const View view = take(rows, stride);
    std::fill_n(view.data, rows * stride, 0.f);
    return view;
  }

  // Where this head's part of a token begins, in an array of so many heads.
  int64_t offset(int64_t token, int64_t heads) const {
    return (token * heads + head_ / (in_.heads / heads)) * in_.head_size;
  }

  View copied(const float* array, int64_t heads) {
    const View view = zeros(tokens_, width_);
    for (int64_t token = 0; token < in_.tokens; token++)
      std::copy_n(array + offset(token, heads), in_.head_size, view.row(token));
    return view;
  }

  View transposed_copy(const float* keys_or_values) {
    const View view = zeros(in_.head_size, long_stride_);
    for (int64_t token = 0; token < in_.tokens; token++) {
      const float* own = keys_or_values + offset(token, in_.kv_heads);
      for (int64_t at = 0; at < in_.head_size; at++) view.row(at)[token] = own[at];
    }
    return view;
  }

  void copy_out(View view, float* array) const {
    for (int64_t token = 0; token < in_.tokens; token++)
      std::copy_n(view.row(token), in_.head_size, array + offset(token, in_.heads));
  }

  const DenseAttention& in_;
  const int64_t head_, tokens_, width_, long_stride_;
  float* free_;
  View queries_, keys_transposed_, weights_;
};

}  // namespace

void dense_attention(const DenseAttention& inputs, float* attended) {
  parallel_for(inputs.heads, [&](int64_t head) { Head(inputs, head).attend(attended); });
}

void dense_attention_backward(const DenseAttention& inputs, const float* attended_gradient, AttentionGradients out) {
  parallel_for(inputs.heads, [&](int64_t head) { Head(inputs, head).differentiate(attended_gradient, out); });
}

}  // namespace pallasite
