#include "feed.h"

#include <algorithm>

namespace pallasite {

bool Feed::offer(const int32_t* input, int64_t size) {
  std::lock_guard lock(mutex_);
  if (!has_ended_) inputs_.emplace_back(input, input + size);
  return !has_ended_;
}

bool Feed::withdraw_last() {
  std::lock_guard lock(mutex_);
  if (inputs_.empty()) return false;
  inputs_.pop_back();
  return true;
}

double Feed::take_result(int32_t* result, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (!result_came_.wait_for(lock, patience, [this] { return !results_.empty(); })) return -1;
  const Result& oldest = results_.front();
  std::copy(oldest.values.begin(), oldest.values.end(), result);
  const std::chrono::duration<double> age = std::chrono::steady_clock::now() - oldest.time;
  results_.pop_front();
  return age.count();
}

bool Feed::exchange(const int32_t* result, int64_t size, int32_t* next_input) {
  std::unique_lock lock(mutex_);
  results_.push_back({{result, result + size}, std::chrono::steady_clock::now()});
  const bool goes_on = !inputs_.empty();
  if (goes_on) {
    std::copy(inputs_.front().begin(), inputs_.front().end(), next_input);
    inputs_.pop_front();
  }
  has_ended_ = !goes_on;
  const bool needs_host = inputs_.empty() || is_urgent(result);
  lock.unlock();
  if (needs_host) {
    holders_++;
    run_elsewhere(this);
  }
  return goes_on;
}

void Feed::run_errand() {
  result_came_.notify_one();
  release();
}

bool Feed::is_urgent(const int32_t* result) const {
  return urgent_.empty() || std::count(urgent_.begin(), urgent_.end(), result[0]);
}

void Feed::release() {
  if (--holders_ == 0) delete this;
}

}  // namespace pallasite
