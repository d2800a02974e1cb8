#include "compact.h"

#include <vector>

#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

using namespace compact;

constexpr int kMantissaBits = 7, kWindow = 16;
constexpr int kBelowMean = 11;                  // exponents of the window; weights thin out more slowly toward zero
constexpr int kFewestWeightsAnException = 128;  // in a compact matrix

// The rows that make one panel.
struct Rows {
  const uint16_t* bits;
  int64_t count, inputs;
};

struct Window {
  uint16_t lowest;  // exponent, as a weight
  int64_t exceptions;
};

INLINE bool is_outside(uint16_t weight, uint16_t lowest) { return uint16_t(weight - lowest) & kSpare; }

Window window_of(Rows rows) {
  int64_t exponents = 0, nonzero = 0, exceptions = 0;
  for (const uint16_t* row = rows.bits; row < rows.bits + rows.count * rows.inputs; row += rows.inputs) {
    uint32_t row_exponents = 0, row_nonzero = 0;
    for (int64_t at = 0; at < rows.inputs; at++) {
      const uint8_t exponent = row[at] >> kMantissaBits;
      row_exponents += exponent, row_nonzero += exponent != 0;
    }
    exponents += row_exponents, nonzero += row_nonzero;
  }
  const int mean = nonzero ? (exponents + nonzero / 2) / nonzero : 0;
  const uint16_t lowest = std::clamp(mean - kBelowMean, 0, 256 - kWindow) << kMantissaBits;
  for (int64_t at = 0; at < rows.count * rows.inputs; at++) exceptions += is_outside(rows.bits[at], lowest);
  return {lowest, exceptions};
}

int64_t place_in_panel(int64_t output, int64_t input) { return (input / 2 * kPanel + output) * 2 + input % 2; }

// One group's words. Padding meets only inputs of zero, or makes outputs that are dropped, so any finite value serves.
void gather_group(Rows rows, int64_t group, uint16_t padding, Pairs* words) {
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

// Returns bits that are zero if every weight lay in the window.
Pairs squeeze_group(const Pairs* words, uint16_t lowest, Pairs* codes) {
  Pairs overflow{};
  for (int at = 0; at < kGroup; at += 4, codes += 3) {
    Pairs lowered[4];
    for (int index = 0; index < 4; index++) {
      const Pairs weights = words[at + index], sizes = (weights | twice(kSign)) - twice(lowest);
      overflow |= sizes & twice(kSpare);
      lowered[index] = (weights & twice(kSign)) | (sizes & twice(kUsed & ~kSign));
    }
    squeeze(lowered, codes);
  }
  return overflow;
}

int64_t compact_bytes(int64_t groups, Window window) {
  const int64_t head_bytes = sizeof(PanelHead) + (window.exceptions + 1) * sizeof(Exception);
  return round_up(head_bytes, kCacheLine) + groups * kStoredVectors * sizeof(Pairs);
}

void write_compact_panel(Rows rows, int64_t groups, uint16_t lowest, char* start, char* end) {
  PanelHead* head = reinterpret_cast<PanelHead*>(start);
  head->lowest = twice(lowest);
  Exception* exception = head->exceptions();
  Pairs* codes = reinterpret_cast<Pairs*>(end) - groups * kStoredVectors;
  for (int64_t group = 0; group < groups; group++, codes += kStoredVectors) {
    Pairs words[kGroup];
    gather_group(rows, group, lowest, words);
    if (!largest_lane(squeeze_group(words, lowest, codes))) continue;
    const uint16_t* weights = reinterpret_cast<const uint16_t*>(words);
    for (int at = 0; at < kGroupWeights; at++) {
      if (is_outside(weights[at], lowest)) *exception++ = {uint32_t(group * kGroupWeights + at), {weights[at]}};
    }
  }
  exception->place = kNoPlace;
}

// The words of a panel, in `room` if they have to be expanded.
const Bfloat16* expanded_panel(const char* packed, int64_t panel, int64_t groups, Scratch<Ints>& room) {
  const auto* directory = reinterpret_cast<const Directory*>(packed);
  const char* start = packed + directory->starts()[panel];
  if (!directory->is_compact) return reinterpret_cast<const Bfloat16*>(start);
  Ints* words = room.take(groups * kGroup);
  Expander expander(start, packed + directory->starts()[panel + 1], groups);
  for (int64_t group = 0; group < groups; group++) expander.next(words + group * kGroup);
  return reinterpret_cast<const Bfloat16*>(words);
}

}  // namespace

void pack_bfloat16(const Bfloat16* weights, int64_t outputs, int64_t inputs, char* packed) {
  const int64_t panels = divide_up(outputs, kPanel), groups = divide_up(inputs, kGroup);
  const int64_t plain_bytes = groups * kGroup * sizeof(Pairs);
  const auto rows_of = [&](int64_t panel) {
    return Rows{&weights[panel * kPanel * inputs].bits, std::min<int64_t>(kPanel, outputs - panel * kPanel), inputs};
  };

  std::vector<Window> windows(panels);
  if (kCompactsBfloat16) parallel_for(panels, [&](int64_t panel) { windows[panel] = window_of(rows_of(panel)); });
  int64_t exceptions = 0;
  for (const Window& window : windows) exceptions += window.exceptions;
  const bool is_compact = kCompactsBfloat16 && exceptions <= outputs * inputs / kFewestWeightsAnException;

  auto* directory = reinterpret_cast<Directory*>(packed);
  directory->is_compact = is_compact;
  int64_t* starts = directory->starts();
  starts[0] = round_up(sizeof(Directory) + (panels + 1) * sizeof(int64_t), kCacheLine);
  for (int64_t panel = 0; panel < panels; panel++)
    starts[panel + 1] = starts[panel] + (is_compact ? compact_bytes(groups, windows[panel]) : plain_bytes);

  parallel_for(panels, [&](int64_t panel) {
    char *start = packed + starts[panel], *end = packed + starts[panel + 1];
    if (is_compact) return write_compact_panel(rows_of(panel), groups, windows[panel].lowest, start, end);
    for (int64_t group = 0; group < groups; group++)
      gather_group(rows_of(panel), group, 0, reinterpret_cast<Pairs*>(start) + group * kGroup);
  });
}

void read_bfloat16_rows(const char* packed, int64_t outputs, int64_t inputs, const int32_t* ids, int64_t count,
                        Bfloat16* rows) {
  // Neighbouring ids often lie in one panel, which a task then expands once.
  parallel_for(divide_up(count, kPanel), [&](int64_t task) {
    static thread_local Scratch<Ints> room;
    const Bfloat16* words = nullptr;
    for (int64_t row = task * kPanel, panel = -1; row < std::min(count, (task + 1) * kPanel); row++) {
      const int64_t id = std::clamp<int64_t>(ids[row], 0, outputs - 1);
      if (id / kPanel != panel) words = expanded_panel(packed, panel = id / kPanel, divide_up(inputs, kGroup), room);
      for (int64_t input = 0; input < inputs; input++)
        rows[row * inputs + input] = words[place_in_panel(id % kPanel, input)];
    }
  });
}

}  // namespace pallasite
