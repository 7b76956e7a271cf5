// The threads among which a program's kernels share large work.

#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

namespace fastexec {

// The calling thread is the first of the pool.
class ThreadPool {
 public:
  using Job = void (*)(const void* argument, int part);

  explicit ThreadPool(int threads) {
    try {
      for (int part = 1; part < threads; ++part) workers_->emplace_back([this, part] { serve(part); });
    } catch (const std::exception&) {
      stop();
      throw;
    }
  }

  ~ThreadPool() { stop(); }

  // Makes this the pool of the kernels that this thread runs next.
  void enter() { current_ = this; }

  // A kernel's `Parallel`.
  static void in_parallel(int parts, Job job, const void* argument) { current_->run(parts, job, argument); }

 private:
  // Kernels follow each other closely, and waking a thread takes longer than many of them run.
  static constexpr std::chrono::microseconds kSpinning{100};

  // A forked child has none of the workers.
  bool has_workers() const { return !workers_->empty() && getpid() == process_; }

  void run(int parts, Job job, const void* argument) {
    if (!has_workers()) {
      for (int part = 0; part < parts; ++part) job(argument, part);
      return;
    }
    parts_ = parts, job_ = job, argument_ = argument;
    busy_ = workers_->size();
    ++round_;
    round_.notify_all();
    run_share(0);
    for (int busy; (busy = busy_) != 0;) wait_for_change(busy_, busy);
  }

  void run_share(int first) const {
    for (int part = first; part < parts_; part += workers_->size() + 1) job_(argument_, part);
  }

  void serve(int first_part) {
    for (unsigned done = 0;; ++done) {
      wait_for_change(round_, done);
      if (!job_) return;
      run_share(first_part);
      if (--busy_ == 0) busy_.notify_one();
    }
  }

  template <typename T>
  static void wait_for_change(const std::atomic<T>& value, T old) {
    const auto end = std::chrono::steady_clock::now() + kSpinning;
    while (value == old && std::chrono::steady_clock::now() < end) continue;
    value.wait(old);
  }

  void stop() {
    if (!workers_->empty() && !has_workers()) {
      static_cast<void>(workers_.release());  // they cannot be joined here, and destroying them would end the process
      return;
    }
    job_ = nullptr;
    ++round_;
    round_.notify_all();
    for (std::thread& worker : *workers_) worker.join();
  }

  static inline thread_local ThreadPool* current_ = nullptr;
  const pid_t process_ = getpid();
  std::atomic<unsigned> round_ = 0;
  std::atomic<int> busy_ = 0;
  int parts_ = 0;
  Job job_ = nullptr;
  const void* argument_ = nullptr;
  std::unique_ptr<std::vector<std::thread>> workers_ = std::make_unique<std::vector<std::thread>>();
};

}  // namespace fastexec
