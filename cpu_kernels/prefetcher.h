// Fetches the weights that come next, a little for each group, so that memory never rests while tiles compute.
#pragma once

#include "processor.h"
#include "simd.h"

namespace pallasite {

// It walks each window of addresses as several streams at once. Xeons lose a fifth on one, and are fastest on eight.
// Zen 3 is fastest on two, and Zen 5 reads one a quarter faster than eight.
class Prefetcher {
 public:
  // How far it runs ahead of the reader.
  static uintptr_t lead() { return reads_one_stream() ? kLeadOfOneStream : kWindow; }

  // `is_read_once` says that the reader takes each line soon, and never again in this product.
  Prefetcher(const char* from, const char* end, int64_t bytes_per_group, bool is_read_once)
      : next_(uintptr_t(from) / kBurst * kBurst),
        due_(next_),
        end_(round_up(uintptr_t(end), kWindow)),
        step_(bytes_per_group),
        is_read_once_(is_read_once) {}

  // For a kernel that goes through each group in several passes.
  uintptr_t step_of(int passes) const { return divide_up(step_, passes); }

  // Scales lie before their panel's codes. Fetched as read once, the last of them would be gone by their turn.
  void keep_scales(const char* scales, int64_t bytes) { scales_ = uintptr_t(scales), scale_bytes_ = bytes; }

  // A kernel for very few rows says how many, since it waits for memory and has instructions to spare.
  template <int Rows = kTileRows>
  INLINE void advance() {
    advance<Rows>(step_);
  }

  template <int Rows = kTileRows, bool KeepsScales = false>
  INLINE void advance(uintptr_t step) {
    due_ = std::min(due_ + step, end_);
    constexpr uintptr_t kLines = !kPrefetchesInBursts && Rows <= 2 ? 1 : kLinesInBurst;
    if (!reads_one_stream()) return fetch_due<kStreams, kLines>();
    // Zen 5 reads single lines faster. Kept out of the larger caches, they leave the rest of a step's data there.
    if (!is_read_once_) return fetch_due<1, kLines>();
    KeepsScales ? fetch_due_keeping_scales() : fetch_due<1, 1, kReadOnce>();
  }

 private:
  static bool reads_one_stream() { return kPrefetchesInBursts && kIsZen5; }

  static constexpr uintptr_t kStreams = kPrefetchesInBursts ? 8 : 2;
  static constexpr uintptr_t kLinesInBurst = kPrefetchesInBursts ? 8 : 2, kBurst = kLinesInBurst * kCacheLine;
  static constexpr int kLocality = kPrefetchesInBursts ? kIntoL1 : kIntoL2;
  static constexpr uintptr_t kWindow = 32 << 10, kLeadOfOneStream = 6 << 10;

  // Successive lines of a window are dealt to its streams in turn.
  template <uintptr_t Streams, uintptr_t Lines, int Locality = kLocality>
  INLINE void fetch_due() {
    for (; next_ < due_; next_ += Lines * kCacheLine) {
      const uintptr_t turn = next_ % kWindow / kCacheLine, first_stream = Lines < Streams ? turn % Streams : 0;
      const uintptr_t first = Streams == 1 ? next_ : next_ / kWindow * kWindow + turn / Streams * kCacheLine;
      UNROLLED_FOR (uintptr_t line = 0; line < Lines; line++) {
        const uintptr_t stream = first_stream + line % Streams;
        const uintptr_t address = first + stream * (kWindow / Streams) + line / Streams * kCacheLine;
        __builtin_prefetch(reinterpret_cast<const char*>(address), 0, Locality);
      }
    }
  }

  INLINE void fetch_due_keeping_scales() {
    for (; next_ < due_; next_ += kCacheLine) {
      const char* line = reinterpret_cast<const char*>(next_);
      next_ - scales_ < scale_bytes_ ? __builtin_prefetch(line, 0, kIntoL1) : __builtin_prefetch(line, 0, kReadOnce);
    }
  }

  uintptr_t next_, due_, end_, step_;
  uintptr_t scales_ = 0, scale_bytes_ = 0;
  bool is_read_once_;
};

}  // namespace pallasite
