#include "threads.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "read_ahead.h"

namespace pallasite {
namespace {

// Long enough to bridge the gap between two kernels of a step; short enough that an idle engine sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(150);

constexpr int kSpinsForErrand = 128;  // a few microseconds, in which a worker that is awake will look

std::atomic<int> requested_threads{1};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready, class Idle>
bool spin_until(Ready ready, Idle idle) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 16; spin++) {
      if (ready()) return true;
      idle();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Spins briefly, then sleeps: spinning on would starve the very thread that it waits for.
class Signal {
 public:
  template <class Ready, class Idle>
  void wait(Ready ready, Idle idle) {
    if (spin_until(ready, idle)) return;
    std::unique_lock lock(mutex_);
    sleepers_++;
    changed_.wait(lock, ready);
    sleepers_--;
  }

  void notify() {
    if (sleepers_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

struct alignas(8) Tasks {
  uint32_t next, end;

  bool empty() const { return next == end; }

  // A thread takes an eighth of those left at a time, since each taking stalls its reading of memory.
  uint32_t end_of_first_few() const { return next + (end - next + 7) / 8; }
};

// The tasks that one thread has yet to run. It takes them from the front, and helpers take them from the back, so that
// each goes through memory in order and none fetches what another will use.
class alignas(128) Stretch {
 public:
  void assign(Tasks tasks) { left_.store(tasks, std::memory_order_relaxed); }

  // Returns those that were left before.
  Tasks take_first_few() {
    Tasks left = left_.load(std::memory_order_relaxed);
    while (!left.empty() && !left_.compare_exchange_weak(left, {left.end_of_first_few(), left.end})) {
    }
    return left;
  }

  Tasks take_later_half() {
    Tasks left = left_.load(std::memory_order_relaxed);
    const auto middle = [&] { return left.next + (left.end - left.next) / 2; };
    while (!left.empty() && !left_.compare_exchange_weak(left, {left.next, middle()})) {
    }
    return {middle(), left.end};
  }

 private:
  static_assert(std::atomic<Tasks>::is_always_lock_free);
  std::atomic<Tasks> left_{Tasks{}};
};

// The caller works too, and waits only for workers that have joined: one that the system has put aside costs nothing.
class Pool {
 public:
  explicit Pool(int threads) : stretches_(threads) {
    for (int id = 1; id < threads; id++) std::thread([this, id] { serve(id); }).detach();
  }

  // Declines while any job has the workers: another thread's, or the one whose task is calling.
  bool try_run(int64_t count, RunTask run, const void* body) {
    if (is_taken_.exchange(true, std::memory_order_acquire)) return false;
    const int64_t threads = stretches_.size();
    for (int64_t id = 0; id < threads; id++) {
      stretches_[id].assign({uint32_t(count * id / threads), uint32_t(count * (id + 1) / threads)});
    }
    run_ = run, body_ = body;
    std::fegetenv(&float_mode_);
    open_job_ = ++jobs_;
    job_posted_.notify();
    work(0);
    open_job_ = 0;
    worker_left_.wait([this] { return joined_ == 0; }, relax);
    is_taken_.store(false, std::memory_order_release);
    return true;
  }

  // Returns whether a worker took it.
  bool hand_over(Errand* errand) {
    Errand* none = nullptr;
    if (!errand_.compare_exchange_strong(none, errand)) return false;
    for (int spin = 0; spin < kSpinsForErrand && errand_ == errand; spin++) relax();
    return !errand_.compare_exchange_strong(errand, nullptr);
  }

 private:
  void serve(int id) {
    ReadAhead read_ahead(id, stretches_.size());
    const auto idle = [&] {
      if (Errand* errand = errand_ ? errand_.exchange(nullptr) : nullptr) errand->run_errand();
      read_ahead.fetch_some();
      relax();
    };
    for (uint64_t done = 0, job = 0;; done = job) {
      job_posted_.wait([&] { return (job = open_job_) != 0 && job != done; }, idle);
      joined_++;
      if (open_job_ == job) {
        std::fesetenv(&float_mode_);  // XLA flushes subnormals, and every thread must round alike
        work(id);
      }
      joined_--;
      worker_left_.notify();
    }
  }

  void work(size_t id) {
    do {
      for (Tasks left; !(left = stretches_[id].take_first_few()).empty();) {
        for (uint32_t task = left.next; task < left.end_of_first_few(); task++) run_(body_, task, left.end);
      }
    } while (take_over_from_another(id));
  }

  bool take_over_from_another(size_t id) {
    for (size_t offset = 1; offset < stretches_.size(); offset++) {
      const Tasks taken = stretches_[(id + offset) % stretches_.size()].take_later_half();
      if (taken.empty()) continue;
      stretches_[id].assign(taken);
      return true;
    }
    return false;
  }

  std::atomic<bool> is_taken_{false};
  std::vector<Stretch> stretches_;
  uint64_t jobs_ = 0;
  alignas(128) std::atomic<uint64_t> open_job_{0};
  RunTask run_ = nullptr;
  const void* body_ = nullptr;
  std::fenv_t float_mode_;
  alignas(128) std::atomic<int> joined_{0};
  alignas(128) Signal job_posted_;
  Signal worker_left_;
  alignas(128) std::atomic<Errand*> errand_{nullptr};
};

Pool& pool() {
  static Pool& pool = *new Pool(thread_count());  // never destroyed: its threads outlive main
  return pool;
}

}  // namespace

void set_thread_count(int count) { requested_threads = count; }
int thread_count() { return requested_threads; }

void run_elsewhere(Errand* errand) {
  if (!pool().hand_over(errand)) errand->run_errand();
}

void run_tasks(int64_t count, RunTask run, const void* body) {
  if (count > 1 && pool().try_run(count, run, body)) return;
  for (int64_t task = 0; task < count; task++) run(body, task, count);
}

}  // namespace pallasite
