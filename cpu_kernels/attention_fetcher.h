// Fetches a span's keys or values ahead of attention. Pages lie anywhere, so the processor cannot guess them.
#pragma once

#include "attention_tile.h"

namespace pallasite {

// It takes a line of each page in turn, which memory serves faster than one page after another.
class PageFetcher {
 public:
  static constexpr int kPages = kSpan / kPageSize;
  static constexpr int kBytesAtOnce = (kPrefetchesInBursts ? kPages : 1) * kCacheLine;

  PageFetcher(const Attention& a, Span span, const void* pool, int64_t block_bytes) {
    if (!span.tile) return;
    for (int page = span.from() / kPageSize; page * kPageSize < span.to(); page++) {
      const int64_t block = span.tile->pages[page] * a.kv_heads + span.tile->kv_head;
      starts_[count_++] = static_cast<const char*>(pool) + block * block_bytes;
    }
    std::fill(starts_ + count_, starts_ + kPages, starts_[0]);  // fetching a line again costs less than a branch
    end_ = divide_up(block_bytes, kCacheLine) * kPages;
  }

  // Keeps pace with a reader of so many bytes.
  INLINE void advance(int bytes) {
    if constexpr (kPrefetchesInBursts) {
      for (; bytes > 0; bytes -= kBytesAtOnce) fetch_from_each_page();
    } else if (next_ < end_) {
      UNROLLED_FOR (; bytes > 0; bytes -= kCacheLine, next_++) fetch_from(next_ % kPages);
    }
  }

  void finish() {
    while (next_ < end_) fetch_from_each_page();
  }

 private:
  INLINE void fetch_from(int page) const { prefetch(starts_[page] + next_ / kPages * kCacheLine); }

  INLINE void fetch_from_each_page() {
    if (next_ >= end_) return;
    for (int page = 0; page < count_; page++) fetch_from(page);
    next_ = (next_ / kPages + 1) * kPages;
  }

  const char* starts_[kPages];
  int count_ = 0;
  uint64_t next_ = 0, end_ = 0;  // in lines, of which each page has every kPages-th
};

}  // namespace pallasite
