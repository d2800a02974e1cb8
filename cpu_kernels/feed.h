// Lets the host hand further steps to a program that is still running, which costs far less than calling it again.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "threads.h"

namespace pallasite {

// The program never waits for the host: if no input is there when a step ends, it ends too.
// It wakes the host when it has taken the last input, and for an urgent result: one that begins with one of the
// `urgent` numbers, or any at all if there are none.
class Feed final : Errand {
 public:
  explicit Feed(std::vector<int32_t> urgent) : urgent_(std::move(urgent)) {}

  // The host's side. `offer` returns false if the program has ended, and `withdraw_last` if it has taken every input.
  bool offer(const int32_t* input, int64_t size);
  bool withdraw_last();
  // Returns how many seconds ago the result came, or a negative number if none came in time.
  double take_result(int32_t* result, std::chrono::milliseconds patience);

  // The program's side: leaves a step's result, and takes the next step's input if there is one.
  bool exchange(const int32_t* result, int64_t size, int32_t* next_input);

  // Each side calls it once, in either order, and so does each errand. The last call frees the feed.
  void release();

 private:
  // Wakes the host, which Linux tends to put on the waker's core. On a worker's core it only slows the next step, but
  // on that of XLA's thread it would stop it.
  void run_errand() override;
  bool is_urgent(const int32_t* result) const;

  struct Result {
    std::vector<int32_t> values;
    std::chrono::steady_clock::time_point time;
  };

  const std::vector<int32_t> urgent_;
  std::mutex mutex_;
  std::condition_variable result_came_;
  std::deque<std::vector<int32_t>> inputs_;
  std::deque<Result> results_;
  bool has_ended_ = false;
  std::atomic<int> holders_{2};
};

}  // namespace pallasite
