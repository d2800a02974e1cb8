#include "compact.h"

#include <vector>

#include "threads.h"
#include "vector_math.h"

namespace pallasite::compact {
namespace {

constexpr int kWindow = 16;
constexpr int kBelowMean = 11;                  // exponents of the window; weights thin out more slowly toward zero
constexpr int kFewestWeightsAnException = 128;  // in a compact matrix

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

}  // namespace

bool try_to_pack(Rows matrix, char* packed) {
  const int64_t panels = matrix.panels(), groups = matrix.groups();
  std::vector<Window> windows(panels);
  parallel_for(panels, [&](int64_t panel) { windows[panel] = window_of(matrix.panel(panel)); });
  int64_t exceptions = 0;
  for (const Window& window : windows) exceptions += window.exceptions;
  if (exceptions > matrix.count * matrix.inputs / kFewestWeightsAnException) return false;

  write_directory(packed, Bfloat16Layout::kCompact, panels,
                  [&](int64_t panel) { return compact_bytes(groups, windows[panel]); });
  parallel_for(panels, [&](int64_t panel) {
    char *start = packed + panel_start(packed, panel), *end = packed + panel_start(packed, panel + 1);
    write_compact_panel(matrix.panel(panel), groups, windows[panel].lowest, start, end);
  });
  return true;
}

}  // namespace pallasite::compact
