// What a program and its plans have beyond core/ where torch is present: operators, generators, and torch's threads.

#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

#include <atomic>
#include <unordered_map>

#include "core/planner.h"
#include "dispatch_keys.h"
#include "number_kernels.h"
#include "samples.h"

// Our kernels run on the threads of the OpenMP library that torch has loaded. `#pragma omp` would use the compiler's
// library instead, which for clang is a second one, with threads that compete with torch's. The libraries of GNU, LLVM
// and Intel all export these functions.
extern "C" {
void GOMP_parallel(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;
}

namespace fastexec {

// A kAlias is a tensor with a version counter of its own.
struct Argument {
  enum Kind { kConstant, kSize, kNumber, kTensor, kAlias, kWrapped, kList };
  Kind kind = kConstant;
  c10::IValue constant;
  int id = kNone;               // of a size or a window
  std::vector<Argument> items;  // of a list, or the one number that is wrapped in a tensor
  c10::TypePtr item_type;
};

struct Operator {
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  bool is_aten;  // fastexec's own operators run in the caller's modes, and custom ops too, but for autocast
  // Set for a custom op. That is looked up for each call, since defining it again leaves `op` dangling.
  std::optional<c10::OperatorName> custom_name = {};
};

struct TorchProgram : Program {
  std::vector<Operator> operators;    // by AtenCall::entry
  std::vector<at::Tensor> constants;  // the memory of the constant buffers
  std::vector<at::Generator> generators;
  // By a hash of the symbols' values. These four change only under the GIL.
  std::unordered_map<uint64_t, std::shared_ptr<const Plan>> plans;
  std::shared_ptr<const Plan> latest;
  Index calls = 0;
  Samples samples;
};

inline c10::ScalarType dtype_of(const Window& window) { return static_cast<c10::ScalarType>(window.type.torch_code); }

inline c10::Device to_torch(Device device) { return {static_cast<c10::DeviceType>(device.type), device.index}; }

inline bool is_on(Device device, const c10::TensorImpl* tensor) {
  return device.is_host() ? tensor->is_cpu() : tensor->device() == to_torch(device);
}

// Those of a dense tensor on a device.
[[gnu::noinline]] inline c10::DispatchKeySet keys_of(c10::Device device) {
  return c10::DispatchKeySet(c10::computeDispatchKey(c10::kFloat, c10::kStrided, device));
}

// Those of its tensor: its device's, and those of a lazy one.
inline c10::DispatchKeySet keys_of(const Window& window) {
  constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU), none;
  const c10::DispatchKeySet dense = window.device.is_host() ? cpu : keys_of(to_torch(window.device));
  constexpr c10::DispatchKeySet conjugate(c10::DispatchKey::Conjugate), negative(c10::DispatchKey::Negative);
  return dense | (window.is_conj ? conjugate : none) | (window.is_neg ? negative : none);
}

inline c10::DimVector look_up(const Plan& plan, const std::vector<SizeId>& ids) {
  c10::DimVector found;
  for (const SizeId id : ids) found.push_back(plan.sizes[id]);
  return found;
}

inline bool has_layout(const Plan& plan, const Window& window, const c10::TensorImpl* tensor) {
  const auto actual_sizes = tensor->sizes(), actual_strides = tensor->strides();
  if (!is_on(window.device, tensor)) return false;
  if (tensor->dtype() != dtype_of(window) || actual_sizes.size() != window.sizes.size()) return false;
  for (size_t dim = 0; dim < actual_sizes.size(); ++dim) {
    if (actual_sizes[dim] != plan.sizes[window.sizes[dim]]) return false;
    if (actual_strides[dim] != plan.sizes[window.strides[dim]] && actual_sizes[dim] != 1 && tensor->numel())
      return false;
  }
  return true;
}

// OpenMP's threads do not exist in a forked child, which would wait for them for ever.
inline std::atomic<bool> has_lost_threads = false;

inline void in_parallel(int parts, void (*job)(const void*, int), const void* argument) {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { has_lost_threads = true; });
  auto run_share = [=] {
    for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) job(argument, part);
  };
  const int threads = registered == 0 && !has_lost_threads ? parts : 1;
  GOMP_parallel([](void* share) { (*static_cast<decltype(run_share)*>(share))(); }, &run_share, threads, 0);
}

constexpr Index kLargestInWorkspace = 16 << 20, kLargestWorkspace = 32 << 20;

inline Resources resources_of_torch(int threads) {
  return {threads, in_parallel, kLargestInWorkspace, kLargestWorkspace, /*has_dispatcher=*/true, numbers::prepare};
}

}  // namespace fastexec
