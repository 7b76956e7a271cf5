// All that the runtime and the kernel library know of each other. Nothing in this folder includes torch.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

namespace fastexec {

using Index = int64_t;

// In the order of DTYPES in passes/table.py.
enum class DType { kBool, kInt64, kFloat32, kFloat64, kBFloat16, kFloat16, kInt32, kInt16, kInt8, kUInt8 };

constexpr Index size_of(DType dtype) {
  constexpr Index sizes[] = {1, 8, 4, 8, 2, 2, 4, 2, 1, 1};
  return sizes[static_cast<int>(dtype)];
}

constexpr int kMostDimensions = 8;

// Strides count elements, and are never negative. The stride of a dimension of size 1 means nothing.
struct Layout {
  DType dtype;
  int rank;
  Index sizes[kMostDimensions], strides[kMostDimensions];

  Index numel() const {
    Index count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }
};

// Calls job(argument, part) for each part below `parts`, on torch's threads, and waits. `job` must not throw.
using Parallel = void (*)(int parts, void (*job)(const void* argument, int part), const void* argument);

// A call of a kernel, without its data. It lives only while the kernel is being prepared.
struct Request {
  const Layout* operands;  // those that it writes, then those that it reads
  int operand_count;
  const Index* ints;
  int int_count;
  const double* floats;
  int float_count;
  int threads;
  Parallel parallel;
  bool has_rival = true;  // false where torch is absent, so that a kernel must take every size that it can
};

// A copy of one of a kernel's operands, in a form that makes the kernel faster. It depends on the instruction set.
struct Packing {
  int operand = 0;
  Index bytes = 0;          // 0 if the kernel has no such form
  std::vector<Index> form;  // two kernels of one name that have the same form make the same copy of an operand
};

// A kernel that is prepared for one set of sizes. Several threads may run it at once.
struct Kernel {
  Index scratch_bytes = 0;  // for all of its threads; the stack is for a few KB only
  Index work = 0;           // roughly, in elementwise operations on floats; long programs run without the GIL

  virtual ~Kernel() = default;

  // `data` has the first element of each operand, at any address. `scratch` is aligned to 64 bytes.
  // Returning false leaves the call to ATen, so an operand that is also read must then be unchanged.
  virtual bool run(char* const* data, char* scratch) const noexcept = 0;

  // A runtime that knows the operand of `packing` never to change may `pack` it once, into memory that is aligned to
  // 64 bytes, and then call `run_packed` in place of `run`. The results are the same.
  virtual Packing packing() const { return {}; }
  virtual void pack(char* /*packed*/, const char* /*operand*/) const noexcept {}
  virtual bool run_packed(char* const* data, char* scratch, const char* /*packed*/) const noexcept {
    return run(data, scratch);
  }
};

// Returns nothing for sizes at which its rival ATen is faster, and for a request that makes no sense.
using Prepare = std::unique_ptr<Kernel> (*)(const Request&);

// A static object of this class enters a kernel in the library.
struct Registration {
  Registration(const char* name, Prepare prepare);
};

// Shares work out among the parts that were decided when a kernel was prepared.
struct Team {
  Parallel parallel = nullptr;
  int parts = 1;

  Team() = default;
  // One thread or all: GNU OpenMP ends the threads that a smaller team leaves out, and must start them again.
  Team(const Request& request, bool worthwhile) : parallel(request.parallel), parts(worthwhile ? request.threads : 1) {}

  // Calls job(part, begin, end) on equal shares of [0, count).
  template <typename Job>
  void share(Index count, const Job& job) const {
    if (parts == 1) return job(0, Index{0}, count);
    const auto one = [&](int part) { job(part, count * part / parts, count * (part + 1) / parts); };
    parallel(parts, [](const void* argument, int part) { (*static_cast<decltype(&one)>(argument))(part); }, &one);
  }
};

}  // namespace fastexec

// The library's one export. Returns null for an unknown name.
extern "C" __attribute__((visibility("default"))) fastexec::Prepare fastexec_find_kernel(const char* name);
