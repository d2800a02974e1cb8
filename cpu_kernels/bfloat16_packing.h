// What the layouts of a bfloat16 matrix have in common when they are written and read back.
#pragma once

#include "matmul.h"
#include "simd.h"

namespace pallasite {

using Pairs = VectorOf<uint32_t>::Type;  // of weights
constexpr int kGroupWeights = kGroup * kPanel;
constexpr int kMantissaBits = 7;

// Weights as [count, inputs]: a matrix, or the part that makes one panel.
struct Rows {
  const uint16_t* bits;
  int64_t count, inputs;

  int64_t panels() const { return divide_up(count, kPanel); }
  int64_t groups() const { return divide_up(inputs, kGroup); }
  Rows panel(int64_t index) const {
    return {bits + index * kPanel * inputs, std::min<int64_t>(kPanel, count - index * kPanel), inputs};
  }
};

inline int64_t directory_bytes(int64_t panels) {
  return round_up(sizeof(Directory) + (panels + 1) * sizeof(int64_t), kCacheLine);
}

// Returns where the last panel ends.
template <class PanelBytes>
int64_t write_directory(char* packed, Bfloat16Layout layout, int64_t panels, PanelBytes panel_bytes) {
  auto* directory = reinterpret_cast<Directory*>(packed);
  directory->layout = layout;
  int64_t* starts = directory->starts();
  starts[0] = directory_bytes(panels);
  for (int64_t panel = 0; panel < panels; panel++) starts[panel + 1] = starts[panel] + panel_bytes(panel);
  return starts[panels];
}

inline int64_t panel_start(const char* packed, int64_t panel) { return Directory::of(packed).starts()[panel]; }

// In the plain layout, where a word is a pair of one output's inputs.
inline int64_t place_in_panel(int64_t output, int64_t input) { return (input / 2 * kPanel + output) * 2 + input % 2; }

// One group's words. Padding meets only inputs of zero, or makes outputs that are dropped, so any finite value serves.
inline void gather_group(Rows rows, int64_t group, uint16_t padding, Pairs* words) {
  uint16_t* to = reinterpret_cast<uint16_t*>(words);
  const int64_t inputs = std::min<int64_t>(kGroup, rows.inputs - group * kGroup);
  if (inputs < kGroup || rows.count < kPanel) std::fill_n(to, kGroupWeights, padding);
  for (int64_t output = 0; output < rows.count; output++) {
    const uint16_t* from = rows.bits + output * rows.inputs + group * kGroup;
    prefetch(from + 4 * kGroup);
    if (inputs == kGroup) {
      UNROLLED_FOR (int at = 0; at < kGroup; at += 2) write(to + place_in_panel(output, at), read<uint32_t>(from + at));
    } else {
      for (int at = 0; at < inputs; at++) to[place_in_panel(output, at)] = from[at];
    }
  }
}

}  // namespace pallasite
