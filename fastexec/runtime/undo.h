// What a run has to put back if a check fails or an operation raises: parts of its inputs, and generators' states.

#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstring>

#include "program.h"

namespace fastexec {

class UndoLog {
 public:
  // `room` is where the saved elements go. The plan has made it large enough.
  UndoLog(const Plan& plan, char* room) : plan_(plan), end_(room) {}

  // Saves just the window's own elements. What lies between them may be another thread's.
  void save(const Window& window, char* address) {
    windows_.push_back({&window, address, end_});
    plan_.for_each_run(window, address,
                       [&](char* run, Index bytes) { std::memcpy(std::exchange(end_, end_ + bytes), run, bytes); });
  }

  // The generator must be the CPU's, and outlive the run.
  void save(const at::Generator& generator) {
    auto* state = generator.get<at::CPUGeneratorImpl>();
    const std::lock_guard lock(state->mutex_);
    generators_.emplace_back(state);
  }

  void clear(char* room) {
    end_ = room;
    windows_.clear();
    generators_.clear();
  }

  void restore() {
    for (auto saved = windows_.rbegin(); saved != windows_.rend(); ++saved) {
      const char* copy = saved->copy;
      plan_.for_each_run(*saved->window, saved->address,
                         [&](char* run, Index bytes) { std::memcpy(run, std::exchange(copy, copy + bytes), bytes); });
    }
    for (SavedGenerator& saved : generators_) {
      at::CPUGeneratorImpl* const state = saved.generator;
      const std::lock_guard lock(state->mutex_);
      state->set_engine(saved.engine);
      state->set_next_float_normal_sample(saved.next_float);
      state->set_next_double_normal_sample(saved.next_double);
    }
  }

 private:
  struct SavedWindow {
    const Window* window;
    char *address, *copy;
  };

  struct SavedGenerator {
    at::CPUGeneratorImpl* generator;
    at::mt19937 engine;
    std::optional<float> next_float;  // normal numbers are made in pairs
    std::optional<double> next_double;

    explicit SavedGenerator(at::CPUGeneratorImpl* state)
        : generator(state),
          engine(state->engine()),
          next_float(state->next_float_normal_sample()),
          next_double(state->next_double_normal_sample()) {}
  };

  const Plan& plan_;
  char* end_;
  c10::SmallVector<SavedWindow, 8> windows_;
  std::vector<SavedGenerator> generators_;
};

}  // namespace fastexec
