#include "draw.h"

#include <cmath>
#include <limits>
#include <vector>

#include "logits.h"
#include "vector_math.h"

namespace pallasite {
namespace {

using Words = VectorOf<uint32_t>::Type;

constexpr int kBlock = 16 * kLanes;

// Scores after the temperature, so none is above zero. A pass skips each block whose peak is under its floor.
struct Block {
  float scores[kBlock];
  float peak;
};
using Blocks = std::vector<Block>;

void apply_temperature(const float* scores, int64_t count, float peak, float temperature, Blocks& blocks) {
  blocks.resize(divide_up(count, kBlock));
  for (Block& block : blocks) {
    const int filled = std::min<int64_t>(count, kBlock);
    std::copy_n(scores, filled, block.scores);
    std::fill(block.scores + filled, block.scores + kBlock, -INFINITY);
    scores += filled, count -= filled;

    Floats peaks = splat(-INFINITY);
    for (int at = 0; at < kBlock; at += kLanes) {
      const Floats tempered = (load(block.scores + at) - peak) / temperature;
      write(block.scores + at, tempered);
      peaks = larger(tempered, peaks);
    }
    block.peak = largest_lane(peaks);
  }
}

// Of the scores at or above the floor. Blocks add up in double, so that a long tail of tiny terms is not lost.
template <class Term>
double sum_from(const Blocks& blocks, float floor, Term term_of) {
  double total = 0;
  for (const Block& block : blocks) {
    if (block.peak < floor) continue;
    Floats sums{};
    for (int at = 0; at < kBlock; at += kLanes) {
      const Floats scores = load(block.scores + at);
      sums += scores >= floor ? term_of(scores) : Floats{};
    }
    total += sum_lanes(sums);
  }
  return total;
}

double count_from(const Blocks& blocks, float floor) {
  return sum_from(blocks, floor, [](Floats) { return splat(1.f); });
}

double weight_from(const Blocks& blocks, float floor) {
  return sum_from(blocks, floor, [](Floats scores) { return exp(scores); });
}

// Raises the floor until it leaves the `top_k` best and their ties. Negative floats' bits grow as they fall.
float top_k_floor(const Blocks& blocks, float floor, int32_t top_k) {
  const float zero = -0.f, lowest = -std::abs(floor);
  uint32_t near = read<uint32_t>(&zero), far = read<uint32_t>(&lowest);
  while (near < far) {
    const uint32_t middle = near + (far - near) / 2;
    const double left = count_from(blocks, read<float>(&middle));
    if (left == top_k) return read<float>(&middle);
    if (left > top_k) {
      far = middle;
    } else {
      near = middle + 1;
    }
  }
  return read<float>(&far);
}

// MurmurHash3's finalizer.
template <class Word>
INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// Each token's number between 0 and 1, from which its noise is made.
class Uniforms {
 public:
  explicit Uniforms(const DrawSettings& settings)
      : first_(mix(settings.key[0] ^ mix(settings.position + settings.key[1]))),
        second_(mix(first_ ^ settings.key[1]) + settings.key[0]) {}

  INLINE Floats from(int32_t token) const {
    const Words bits = mix(mix((Words)(lane_ids() + token) + first_) ^ second_);
    return (to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f;
  }

 private:
  const uint32_t first_, second_;
};

float gumbel_noise(float uniform) { return -std::log(-std::log1p(-std::min(uniform, 1 - 0x1p-24f))); }

// The noise is under -log(uniform), and a float's bits, read as an integer, never overstate its logarithm.
INLINE Floats most_noise(Floats uniforms) {
  constexpr float kLog2 = 0.693147181f, kRoomForRounding = 0.01f;
  return fma(to_floats((Ints)uniforms), splat(-kLog2 * 0x1p-23f), splat(127 * kLog2 + kRoomForRounding));
}

struct Choice {
  int32_t token;
  float score;
};

// Among the scores at or above the floor. Logarithms are taken only for the few tokens that might take the lead.
Choice noisy_argmax(const Blocks& blocks, float floor, const Uniforms& uniforms) {
  Choice leader{};
  float lead = -INFINITY;
  for (size_t index = 0; index < blocks.size(); index++) {
    const Block& block = blocks[index];
    if (block.peak < floor) continue;
    const int32_t start = index * kBlock;
    float uniform[kBlock], bound[kBlock];
    Floats highest = splat(-INFINITY);
    for (int at = 0; at < kBlock; at += kLanes) {
      const Floats scores = load(block.scores + at), own = uniforms.from(start + at);
      const Floats bounds = scores >= floor ? scores + most_noise(own) : splat(-INFINITY);
      write(uniform + at, own);
      write(bound + at, bounds);
      highest = larger(highest, bounds);
    }
    if (largest_lane(highest) <= lead) continue;

    for (int at = 0; at < kBlock; at++) {
      if (bound[at] <= lead) continue;
      const float noisy = block.scores[at] + gumbel_noise(uniform[at]);
      if (noisy > lead) lead = noisy, leader = {start + at, block.scores[at]};
    }
  }
  return leader;
}

}  // namespace

int32_t draw(const float* scores, int64_t count, const DrawSettings& settings) {
  const int32_t likeliest = argmax(scores, count);
  if (settings.temperature == 0 || !std::isfinite(scores[likeliest])) return likeliest;
  static thread_local Blocks blocks;
  apply_temperature(scores, count, scores[likeliest], settings.temperature, blocks);

  float floor = std::max(std::log(settings.min_p), std::numeric_limits<float>::lowest());
  if (settings.top_k > 0) floor = top_k_floor(blocks, floor, settings.top_k);
  const Uniforms uniforms(settings);
  Choice choice = noisy_argmax(blocks, floor, uniforms);
  if (settings.top_p >= 1) return choice.token;

  // If likelier tokens already fill the nucleus, the winner is among them.
  const double nucleus_weight = settings.top_p * weight_from(blocks, floor);
  while (choice.score < 0) {
    floor = std::nextafter(choice.score, 0.f);
    if (weight_from(blocks, floor) < nucleus_weight) break;
    choice = noisy_argmax(blocks, floor, uniforms);
  }
  return choice.token;
}

}  // namespace pallasite
