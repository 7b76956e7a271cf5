// The memory of a loaded program.

#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "core/plan.h"

namespace fastexec {

// An aligned block.
class Memory {
 public:
  Memory() = default;

  // Its content is undefined.
  explicit Memory(Index bytes) : bytes_(bytes) {
    // Filling small pages takes several times as long as reading a file does.
    constexpr Index huge_page = 2 << 20;
    const bool is_large = bytes >= 2 * huge_page;
    void* data;
    if (posix_memalign(&data, is_large ? huge_page : kAlignment, std::max<Index>(bytes, 1))) throw std::bad_alloc();
    data_.reset(static_cast<char*>(data));
#ifdef MADV_HUGEPAGE
    if (is_large) madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);
#endif
  }

  char* data() const { return data_.get(); }
  Index size() const { return bytes_; }

  // A block that has to grow starts again from zeros, so that no program can show what the process has freed.
  void reserve(Index bytes) {
    if (data_ && bytes <= bytes_) return;
    *this = {};
    *this = Memory(bytes);
    std::memset(data(), 0, bytes);
  }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data_;
  Index bytes_ = 0;
};

}  // namespace fastexec
