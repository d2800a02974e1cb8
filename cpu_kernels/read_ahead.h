// Keeps memory busy between two products. While one thread runs XLA and the small kernels, the others have nothing to
// do, so they fetch the weights that come next.
#pragma once

#include <cstdint>

namespace pallasite {

// Every step reads the matrices in the same order, so the one that followed this matrix last time is expected again.
// Each thread has a stretch in each of a matrix's equal parts.
void matrix_was_read(const void* start, int64_t bytes, int parts);

// One thread's progress through its stretch of the expected matrix. A wrong guess changes no result, and a prefetch of
// memory that has been freed is ignored.
class ReadAhead {
 public:
  ReadAhead(int thread, int threads) : thread_(thread), threads_(threads) {}

  // Fetches a few lines, if any are left. Pause between calls: Zen 3 drops prefetches that come faster than memory.
  void fetch_some();

 private:
  int thread_, threads_;
  uintptr_t matrix_ = 0, next_ = 0, end_ = 0, parts_ = 1, part_bytes_ = 0;
};

}  // namespace pallasite
