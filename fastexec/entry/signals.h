// Keeps Ctrl-C from coming between lean code's writes to tensors and the epilogue that replays its Python writes.

#pragma once

#include <signal.h>

#include <iterator>

#include "platform.h"

namespace fastexec {

// While it lives, the signals that end programs only leave a note. It sends them again when it ends.
class HeldSignals {
 public:
  HeldSignals() {
    static thread_local const bool runs_handlers = is_main_thread();
    is_holding_ = runs_handlers;
    struct sigaction noting = {};
    noting.sa_handler = note;
    noting.sa_flags = SA_RESTART | SA_ONSTACK;
    for (size_t at = 0; is_holding_ && at < kCount; ++at) sigaction(kSignals[at], &noting, &handlers_[at]);
  }

  HeldSignals(const HeldSignals&) = delete;

  ~HeldSignals() {
    for (size_t at = 0; is_holding_ && at < kCount; ++at) {
      struct sigaction replaced;
      sigaction(kSignals[at], &handlers_[at], &replaced);
      if (replaced.sa_handler != note) sigaction(kSignals[at], &replaced, nullptr);  // a custom op has set it
      if (!has_come[at]) continue;
      has_come[at] = false;
      raise(kSignals[at]);
    }
  }

 private:
  static constexpr int kSignals[] = {SIGINT, SIGTERM, SIGALRM};
  static constexpr size_t kCount = std::size(kSignals);
  static inline volatile sig_atomic_t has_come[kCount] = {};

  static void note(int signal) {
    for (size_t at = 0; at < kCount; ++at) {
      if (signal == kSignals[at]) has_come[at] = true;
    }
  }

  bool is_holding_;
  struct sigaction handlers_[kCount];
};

}  // namespace fastexec
