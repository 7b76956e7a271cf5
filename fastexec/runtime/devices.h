// What a program needs for tensors on other devices than the CPU. It never touches their memory itself: it asks the
// dispatcher, so the device's allocator and the caller's current stream apply as they do in eager.

#pragma once

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "program.h"

namespace fastexec {

inline c10::Storage new_storage_on(Device device, Index bytes) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRecordedKeys);
  return at::empty({bytes}, at::TensorOptions(c10::kByte).device(to_torch(device))).storage();
}

// The default generators of the devices on which a program draws numbers that it may have to take back.
inline std::vector<at::Generator> device_generators_of(const Program& program) {
  std::vector<at::Generator> found;
  for (int at = 0; at < program.end_of_undoing; ++at) {
    if (!program.instructions[at].is_random) continue;
    for (const WindowId id : program.instructions[at].written) {
      const Device device = program.windows[id].device;
      if (device.is_host()) continue;
      const at::Generator& generator = at::globalContext().defaultGenerator(to_torch(device));
      if (std::find(found.begin(), found.end(), generator) == found.end()) found.push_back(generator);
    }
  }
  return found;
}

// Copies of what a run is about to change on devices. UndoLog does the same for the host.
class DeviceUndoLog {
 public:
  void save(at::Tensor tensor) {
    const c10::impl::ExcludeDispatchKeyGuard below(kRecordedKeys);
    at::Tensor copy = tensor.clone();
    tensors_.emplace_back(std::move(tensor), std::move(copy));
  }

  void save(at::Generator generator) {
    const std::lock_guard lock(generator.mutex());
    generators_.emplace_back(generator, generator.get_state());
  }

  void restore() {
    const c10::impl::ExcludeDispatchKeyGuard below(kRecordedKeys);
    for (auto saved = tensors_.rbegin(); saved != tensors_.rend(); ++saved) saved->first.copy_(saved->second);
    for (auto& [generator, state] : generators_) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    }
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace fastexec
