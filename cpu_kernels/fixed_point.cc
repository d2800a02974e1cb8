#include "fixed_point.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "threads.h"
#include "vector_math.h"

namespace pallasite::fixed_point {
namespace {

// Exponents are biased, as in a float.
constexpr int kLowestStep = 1, kNoStep = 255;
constexpr int kExactAbove = 7, kLargestAbove = 13;  // exponents, above the step's
static_assert(kSmallestExact == 1 << kExactAbove && kLargest >> kLargestAbove == 1);

INLINE int exponent_of(uint16_t weight) { return uint8_t(weight >> kMantissaBits); }
INLINE bool is_listed(uint16_t weight, int step) { return exponent_of(weight) < step + kExactAbove; }

template <class Exponent>
INLINE auto bits_of_inverse(Exponent step) {
  return (254 - step) << 23;
}

// The finest at which neither the largest weight nor the block's length is too large.
int step_of(const uint16_t* weights, int count) {
  uint16_t largest = 0;
  for (int at = 0; at < count; at++) largest = std::max<uint16_t>(largest, weights[at] & 0x7fff);
  if (exponent_of(largest) == 255) return kNoStep;
  int step = std::max(kLowestStep, exponent_of(largest) - kLargestAbove);

  uint16_t padded[kBlock] = {};
  std::copy_n(weights, count, padded);
  const Floats inverse = (Floats)splat(bits_of_inverse(step));
  Floats squares{};
  for (int at = 0; at < kBlock; at += 2 * kLanes) {
    const Pairs pairs = read<Pairs>(padded + at);
    const Floats first = (Floats)(pairs << 16) * inverse, second = (Floats)(pairs & 0xffff0000) * inverse;
    squares += first * first + second * second;
  }
  for (float length = std::sqrt(sum_lanes(squares)); length > kLongestBlock; length /= 2) step++;
  return step;
}

// Calls body(block, weights, count) for each block of an output.
template <class Body>
INLINE void each_block(Rows rows, int64_t output, Body body) {
  for (int64_t first = 0; first < rows.inputs; first += kBlock)
    body(first / kBlock, rows.bits + output * rows.inputs + first, int(std::min<int64_t>(kBlock, rows.inputs - first)));
}

struct Codes {
  Pairs mantissas, nibbles;
};

// Of the weights in the high halves of the lanes.
INLINE Codes encode(Pairs weights, Ints steps) {
  const Ints sizes = (Ints)weights & 0x7fff0000, above_listed = (sizes >> 23) - steps - (kExactAbove - 1);
  const Ints is_exact = above_listed > 0;
  const Ints rounded = round_to_ints((Floats)sizes * (Floats)bits_of_inverse(steps));
  const Ints mantissas = select(is_exact, (sizes >> 16 & 0x7f) | kSmallestExact, rounded);
  return {(Pairs)mantissas, (Pairs)(above_listed & is_exact) | (weights >> 31) * kSignOfNibble};
}

// `words` are one side's pairs of inputs, which lie two vectors apart.
INLINE Octet encode_octet(const Pairs* words, Ints steps) {
  Octet octet{};
  UNROLLED_FOR (int input = 0; input < Octet::kInputs; input++) {
    const Pairs pair = words[input / 2 * 2];
    const Codes codes = encode(input % 2 ? pair : pair << 16, steps);
    octet.mantissas[input / 4] |= codes.mantissas << 8 * Octet::byte_of(input);
    octet.nibbles |= codes.nibbles << (8 * Octet::byte_of(input) + input / 4 * 4);
  }
  return octet;
}

void write_octets(Rows rows, const uint8_t* steps, Octet* octets) {
  for (int64_t group = 0; group < rows.groups(); group++) {
    Pairs words[kGroup];
    gather_group(rows, group, 0, words);
    const uint8_t* own_steps = steps + group * kGroup / kBlock * kPanel;
    for (int input = 0; input < kGroup; input += Octet::kInputs) {
      for (int side = 0; side < 2; side++)
        *octets++ = encode_octet(words + input + side, load_ints(own_steps + side * kLanes));
    }
  }
}

void write_list(Rows rows, int64_t output, const uint8_t* steps, uint16_t* list) {
  each_block(rows, output, [&](int64_t block, const uint16_t* weights, int count) {
    const int step = steps[block * kPanel + output];
    uint16_t listed[kBlock];
    int found = 0;
    for (int at = 0; at < count; at++) listed[found] = weights[at], found += is_listed(weights[at], step);
    list = std::copy_n(listed, found, list);
  });
}

}  // namespace

// Behind the panels lie, for each output, where its listed weights begin, and then those.
bool try_to_pack(Rows matrix, char* packed) {
  const int64_t panels = matrix.panels(), blocks = divide_up(matrix.inputs, kBlock);
  std::vector<uint8_t> steps(panels * blocks * kPanel, kLowestStep);
  std::vector<int64_t> list_starts(matrix.count + 1);
  parallel_rows(matrix.count, matrix.inputs, [&](int64_t output) {
    int64_t listed = 0;
    each_block(matrix, output, [&](int64_t block, const uint16_t* weights, int count) {
      const int step = step_of(weights, count);
      steps[(output / kPanel * blocks + block) * kPanel + output % kPanel] = step;
      listed += std::count_if(weights, weights + count, [&](uint16_t weight) { return is_listed(weight, step); });
    });
    list_starts[output + 1] = listed;
  });
  std::partial_sum(list_starts.begin(), list_starts.end(), list_starts.begin());

  const int64_t panel_bytes = octets_at(blocks) + matrix.groups() * kGroup / Octet::kInputs * 2 * sizeof(Octet);
  const int64_t list_bytes = matrix.count * sizeof(int64_t) + list_starts.back() * sizeof(Bfloat16);
  const int64_t room = panels * matrix.groups() * kGroupWeights * sizeof(Bfloat16);
  if (panels * panel_bytes + list_bytes > room || std::count(steps.begin(), steps.end(), kNoStep)) return false;

  char* end =
      packed + write_directory(packed, Bfloat16Layout::kFixedPoint, panels, [&](int64_t) { return panel_bytes; });
  auto* lists =
      reinterpret_cast<uint16_t*>(std::copy_n(list_starts.data(), matrix.count, reinterpret_cast<int64_t*>(end)));
  parallel_for(panels, [&](int64_t panel) {
    const Rows rows = matrix.panel(panel);
    const uint8_t* own_steps = &steps[panel * blocks * kPanel];
    char* start = packed + panel_start(packed, panel);
    std::copy_n(own_steps, blocks * kPanel, start);
    write_octets(rows, own_steps, reinterpret_cast<Octet*>(start + octets_at(blocks)));
    for (int64_t output = 0; output < rows.count; output++)
      write_list(rows, output, own_steps, lists + list_starts[panel * kPanel + output]);
  });
  return true;
}

void read_row(const char* packed, int64_t outputs, int64_t inputs, int64_t output, Bfloat16* row) {
  const auto* list_starts = reinterpret_cast<const int64_t*>(packed + panel_start(packed, divide_up(outputs, kPanel)));
  const Bfloat16* list = reinterpret_cast<const Bfloat16*>(list_starts + outputs) + list_starts[output];
  const char* start = packed + panel_start(packed, output / kPanel);
  const uint8_t* steps = reinterpret_cast<const uint8_t*>(start) + output % kPanel;
  const Octet* octets = reinterpret_cast<const Octet*>(start + octets_at(divide_up(inputs, kBlock)));
  const int side = output % kPanel / kLanes, lane = output % kLanes;
  for (int64_t input = 0; input < inputs; input++) {
    const Octet& octet = octets[input / Octet::kInputs * 2 + side];
    const int half = input / 4 % 2, shift = 8 * Octet::byte_of(input % 4);
    const int nibble = octet.nibbles[lane] >> (shift + 4 * half) & 15, above_listed = nibble % kSignOfNibble;
    const int exponent = steps[input / kBlock * kPanel] + kExactAbove - 1 + above_listed;
    const int size = exponent << kMantissaBits | (octet.mantissas[half][lane] >> shift & 0x7f);
    row[input] = above_listed ? Bfloat16{uint16_t(nibble / kSignOfNibble << 15 | size)} : *list++;
  }
}

}  // namespace pallasite::fixed_point
