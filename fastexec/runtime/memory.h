// The memory of a run: a workspace for intermediates, and storages for results.

#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstdlib>

#include "program.h"

namespace fastexec {

// A thread keeps one workspace for all programs. It is lent out, since an operator may lead to another program.
class Workspace {
 public:
  explicit Workspace(Index bytes) : kept_(kept()) {
    if (kept_.bytes >= bytes) {
      std::swap(lent_, kept_);
    } else {
      kept_ = {};
      lent_ = {std::unique_ptr<char, Free>(static_cast<char*>(c10::alloc_cpu(bytes))), bytes};
    }
  }
  ~Workspace() {
    if (lent_.bytes <= 2 * kLargestWorkspace) std::swap(lent_, kept_);
  }
  char* data() const { return lent_.data.get(); }

 private:
  struct Free {
    void operator()(char* data) const { c10::free_cpu(data); }
  };
  struct Memory {
    std::unique_ptr<char, Free> data;
    Index bytes = 0;
  };
  static Memory& kept() {
    thread_local Memory memory;
    return memory;
  }
  Memory lent_;
  Memory& kept_;
};

// torch's allocator asks for aligned memory, which takes glibc longer than a small program runs. So a small block comes
// from malloc, and has the address to free just before it.
inline c10::Storage new_storage(size_t bytes) {
  c10::Allocator* const allocator = c10::GetCPUAllocator();
  const bool is_small = bytes > 0 && bytes <= 16384 && allocator == c10::GetDefaultCPUAllocator();
  char* const block =
      is_small && !c10::memoryProfilingEnabled() ? static_cast<char*>(std::malloc(bytes + kAlignment)) : nullptr;
  if (!block) return c10::Storage({}, bytes, allocator->allocate(bytes), allocator, /*resizable=*/true);
  void** const data = reinterpret_cast<void**>(block + kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment);
  data[-1] = block;
  const auto free = [](void* data) { std::free(static_cast<void**>(data)[-1]); };
  return c10::Storage({}, bytes, c10::DataPtr(data, data, free, c10::kCPU), allocator, /*resizable=*/true);
}

}  // namespace fastexec
