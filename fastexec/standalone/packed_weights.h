// The packed forms of a file's weights. They depend on the instruction set and on the sizes of a call, so they are made
// by the first call that needs them, and the file holds the plain weights.

#pragma once

#include <map>
#include <tuple>

#include "memory.h"

namespace fastexec {

class PackedWeights {
 public:
  // Returns the form that this kernel wants of an operand that never changes. Returns null if the
  // forms would then take more than `room` bytes in all. `prepare` is the function that made the kernel.
  const char* find(Prepare prepare, const Kernel& kernel, Packing packing, const char* operand, Index room) {
    Key key{operand, reinterpret_cast<uintptr_t>(prepare), std::move(packing.form)};
    if (const auto found = forms_.find(key); found != forms_.end()) return found->second.data();
    if (packing.bytes > room - bytes_) return nullptr;
    Memory form(packing.bytes);
    kernel.pack(form.data(), operand);
    bytes_ += packing.bytes;
    return forms_.emplace(std::move(key), std::move(form)).first->second.data();
  }

  Index bytes() const { return bytes_; }
  void clear() { *this = {}; }

 private:
  using Key = std::tuple<const char*, uintptr_t, std::vector<Index>>;

  std::map<Key, Memory> forms_;
  Index bytes_ = 0;
};

}  // namespace fastexec
