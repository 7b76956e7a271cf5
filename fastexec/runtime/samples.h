// Times some of the calls of a program or an entry, for `explain`.

#pragma once

#include <chrono>
#include <cstdint>

namespace fastexec {

struct Samples {
  int64_t count = 0, nanoseconds = 0;
};

// Adds the time for which it lives to `samples`, if the call of this number is one to time. Needs the GIL.
class Stopwatch {
 public:
  Stopwatch(Samples& samples, int64_t earlier_calls) {
    // The first call prepares much, and the others would not notice a clock that is read so seldom.
    if (earlier_calls % kPause == 1 || (earlier_calls > 1 && earlier_calls < kEarlyCalls)) [[unlikely]] {
      samples_ = &samples;
      is_early_ = earlier_calls < kEarlyCalls;
      start_ = Clock::now();
    }
  }

  ~Stopwatch() {
    if (!samples_) [[likely]]
      return;
    if (is_early_) *samples_ = {};  // the one before may have loaded a library
    ++samples_->count;
    samples_->nanoseconds += std::chrono::nanoseconds(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kPause = 61, kEarlyCalls = 8;

  Samples* samples_ = nullptr;
  bool is_early_ = false;
  Clock::time_point start_;
};

}  // namespace fastexec
