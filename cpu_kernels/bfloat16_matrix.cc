#include "bfloat16_matrix.h"

#include "compact.h"
#include "fixed_point.h"
#include "threads.h"

namespace pallasite {
namespace {

#if defined(PALLASITE_FIXED_POINT)
constexpr bool kHasFixedPointLayout = true;
#else
constexpr bool kHasFixedPointLayout = false;
#endif

void pack_plain(Rows matrix, char* packed) {
  const int64_t panel_bytes = matrix.groups() * kGroupWeights * sizeof(Bfloat16);
  write_directory(packed, Bfloat16Layout::kPlain, matrix.panels(), [&](int64_t) { return panel_bytes; });
  parallel_for(matrix.panels(), [&](int64_t panel) {
    Pairs* words = reinterpret_cast<Pairs*>(packed + panel_start(packed, panel));
    for (int64_t group = 0; group < matrix.groups(); group++)
      gather_group(matrix.panel(panel), group, 0, words + group * kGroup);
  });
}

// The words of a plain or a compact panel, in `room` if they have to be expanded.
const Bfloat16* words_of_panel(const char* packed, int64_t panel, int64_t groups, Scratch<Ints>& room) {
  const char* start = packed + panel_start(packed, panel);
  if (Directory::of(packed).layout == Bfloat16Layout::kPlain) return reinterpret_cast<const Bfloat16*>(start);
  Ints* words = room.take(groups * kGroup);
  compact::Expander expander(start, packed + panel_start(packed, panel + 1), groups);
  for (int64_t group = 0; group < groups; group++) expander.next(words + group * kGroup);
  return reinterpret_cast<const Bfloat16*>(words);
}

}  // namespace

bool shrinks_bfloat16(bool may_round) { return (kHasFixedPointLayout && may_round) || kHasCompactLayout; }

void pack_bfloat16(const Bfloat16* weights, int64_t outputs, int64_t inputs, bool may_round, char* packed) {
  const Rows matrix{&weights->bits, outputs, inputs};
  if (kHasFixedPointLayout && may_round && fixed_point::try_to_pack(matrix, packed)) return;
  if (kHasCompactLayout && compact::try_to_pack(matrix, packed)) return;
  pack_plain(matrix, packed);
}

void read_bfloat16_rows(const char* packed, int64_t outputs, int64_t inputs, const int32_t* ids, int64_t count,
                        Bfloat16* rows) {
  const bool is_fixed_point = Directory::of(packed).layout == Bfloat16Layout::kFixedPoint;
  // Neighbouring ids often lie in one panel, which a task then expands once.
  parallel_for(divide_up(count, kPanel), [&](int64_t task) {
    static thread_local Scratch<Ints> room;
    const Bfloat16* words = nullptr;
    for (int64_t row = task * kPanel, panel = -1; row < std::min(count, (task + 1) * kPanel); row++) {
      const int64_t id = std::clamp<int64_t>(ids[row], 0, outputs - 1);
      Bfloat16* to = rows + row * inputs;
      if (is_fixed_point) {
        fixed_point::read_row(packed, outputs, inputs, id, to);
        continue;
      }
      if (id / kPanel != panel) words = words_of_panel(packed, panel = id / kPanel, divide_up(inputs, kGroup), room);
      for (int64_t input = 0; input < inputs; input++) to[input] = words[place_in_panel(id % kPanel, input)];
    }
  });
}

}  // namespace pallasite
