// A pool of threads for kernels that last microseconds, on cores that other work may want too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pallasite {

// Takes effect if called before the first kernel.
void set_thread_count(int count);
int thread_count();

using RunTask = void (*)(const void* body, int64_t task, int64_t stretch_end);
void run_tasks(int64_t count, RunTask run, const void* body);

struct Errand {
  virtual ~Errand() = default;
  virtual void run_errand() = 0;
};

// Has an idle worker run it, and does not wait for its end. If none takes it at once, the caller runs it.
void run_elsewhere(Errand* errand);

// Runs body(task, stretch_end) for each task below `count`. Each thread walks a stretch of its own in order, then helps
// with the others. While those tasks have the workers, any that they start run on the thread that starts them.
template <class Body>
void parallel_stretches(int64_t count, const Body& body) {
  const RunTask run = [](const void* erased, int64_t task, int64_t stretch_end) {
    (*static_cast<const Body*>(erased))(task, stretch_end);
  };
  run_tasks(count, run, &body);
}

// Runs body(0) to body(count - 1).
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  parallel_stretches(count, [&](int64_t task, int64_t) { body(task); });
}

// Runs body(row) for cheap rows, in tasks large enough to be worth handing to another thread.
template <class Body>
void parallel_rows(int64_t rows, int64_t row_width, const Body& body) {
  const int64_t rows_per_task = 1 + 8192 / row_width;
  parallel_for((rows + rows_per_task - 1) / rows_per_task, [&](int64_t task) {
    for (int64_t row = task * rows_per_task; row < rows && row < (task + 1) * rows_per_task; row++) body(row);
  });
}

// Room that only grows, so that a step allocates nothing. Declare it thread_local.
template <class T>
class Scratch {
 public:
  T* take(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace pallasite
