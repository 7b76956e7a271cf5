// A library of kernels for this machine that has server.cpp do all the work. So the tests of the kernels, which need
// torch, run here, while the kernels that they test run under the emulator.

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <numeric>
#include <string>
#include <utility>

#include "messages.h"

using namespace fastexec;

namespace {

Channel channel;
std::mutex turn;
std::vector<std::string> names;

size_t bytes_of(const Layout& layout) {
  Index last = 0;
  for (int dim = 0; dim < layout.rank; ++dim) last += (layout.sizes[dim] - 1) * layout.strides[dim];
  return layout.numel() ? (last + 1) * size_of(layout.dtype) : 0;
}

struct RemoteKernel final : Kernel {
  void* remote;
  std::vector<size_t> extents;  // of its operands, in bytes

  ~RemoteKernel() override {
    const std::lock_guard lock(turn);
    channel.send(kFree);
    channel.send(remote);
  }

  // The operands go into one block, in which they overlap as they do here and keep their places in a cache line.
  bool run(char* const* data, char*) const noexcept override {
    std::vector<size_t> order(extents.size()), starts(extents.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return data[a] < data[b]; });
    std::vector<char> block;
    char* end = nullptr;  // of the operands so far. It lies at the end of the block.
    for (const size_t at : order) {
      if (data[at] >= end) block.resize(block.size() / 64 * 64 + 64 + uintptr_t(end = data[at]) % 64);
      starts[at] = block.size() - (end - data[at]);
      if (char* const own_end = data[at] + extents[at]; own_end > end) {
        block.insert(block.end(), end, own_end);
        end = own_end;
      }
    }
    const std::lock_guard lock(turn);
    channel.send(kRun);
    channel.send(remote);
    channel.send_all(starts.data(), starts.size());
    channel.send_all(block.data(), block.size());
    const bool has_run = channel.receive<bool>();
    block = channel.receive_all<char>();
    for (const size_t at : order) {
      const char* const after = block.data() + starts[at];
      if (std::memcmp(data[at], after, extents[at])) std::memcpy(data[at], after, extents[at]);  // some are read-only
    }
    return has_run;
  }
};

std::unique_ptr<Kernel> prepare(const std::string& name, const Request& request) {
  const std::lock_guard lock(turn);
  channel.send(kPrepare);
  channel.send_all(name.c_str(), name.size() + 1);
  channel.send_all(request.operands, request.operand_count);
  channel.send_all(request.ints, request.int_count);
  channel.send_all(request.floats, request.float_count);
  channel.send(request.threads);
  // As in an exported file, kernels take every size that they can. But "rank" would then order ties in its own way.
  channel.send(name == "rank");
  void* const remote = channel.receive<void*>();
  const Index work = channel.receive<Index>();
  if (!remote) return nullptr;
  auto kernel = std::make_unique<RemoteKernel>();
  kernel->remote = remote, kernel->work = work;
  for (int at = 0; at < request.operand_count; ++at) kernel->extents.push_back(bytes_of(request.operands[at]));
  return kernel;
}

// A Prepare is a plain function, so each name needs one of its own.
constexpr auto kPrepares = []<size_t... At>(std::index_sequence<At...>) {
  return std::array<Prepare, sizeof...(At)>{[](const Request& request) { return prepare(names[At], request); }...};
}(std::make_index_sequence<256>{});

}  // namespace

extern "C" void connect_to_server(int from, int to) { channel = {fdopen(from, "rb"), fdopen(to, "wb")}; }

Prepare fastexec_find_kernel(const char* name) {
  const size_t at = std::find(names.begin(), names.end(), name) - names.begin();
  if (at == names.size()) names.emplace_back(name);
  return kPrepares.at(at);
}
