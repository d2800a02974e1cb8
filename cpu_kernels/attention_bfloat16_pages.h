// A span's pages in a bfloat16 cache. They are laid out as both pairs and tiles read them: keys as
// [head_size / 2, kPageSize, 2], and values as [kPageSize / 2, head_size, 2].
#pragma once

#include "attention_tile.h"

namespace pallasite {

constexpr int kStep = sizeof(Ints) / sizeof(Bfloat16);  // inputs that are added up at a time
static_assert(kStep == kPageSize && kPanel == kPageSize);

using RoundedRows = Ints[kQueryRows<Bfloat16>];  // one step of each row: of its query, or of its softmax weights

struct SpanPages {
  HeadPages<Bfloat16> head;
  int first, count;  // a position, and the pages from there on

  SpanPages(const Attention& a, Span span)
      : head{a, span.tile->pages, span.tile->kv_head},
        first(span.from() / kPageSize * kPageSize),
        count(divide_up(span.to() - first, kPageSize)) {}

  const Bfloat16* keys(int page) const { return head.keys(first + page * kPageSize); }
  const Bfloat16* values(int page) const { return head.values(first + page * kPageSize); }
};

}  // namespace pallasite
