// Runs under the emulator, and serves proxy.cpp with the library of kernels that its argument names.

#include <dlfcn.h>

#include <cstring>

#include "messages.h"

using namespace fastexec;

namespace {

Channel channel{stdin, stdout};

void in_turn(int parts, void (*job)(const void*, int), const void* argument) {
  for (int part = 0; part < parts; ++part) job(argument, part);
}

void prepare(decltype(&fastexec_find_kernel) find) {
  const auto name = channel.receive_all<char>();
  const auto operands = channel.receive_all<Layout>();
  const auto ints = channel.receive_all<Index>();
  const auto floats = channel.receive_all<double>();
  const int threads = channel.receive<int>();
  const bool has_rival = channel.receive<bool>();
  const Request request{operands.data(), int(operands.size()), ints.data(), int(ints.size()),
                        floats.data(),   int(floats.size()),   threads,     in_turn,
                        has_rival};
  const Kernel* const kernel = find(name.data())(request).release();
  channel.send(kernel);
  channel.send(kernel ? kernel->work : 0);
}

std::unique_ptr<char, void (*)(void*)> aligned_block(size_t bytes) {
  return {static_cast<char*>(std::aligned_alloc(64, bytes / 64 * 64 + 64)), std::free};
}

void run() {
  const auto* const kernel = channel.receive<const Kernel*>();
  const auto starts = channel.receive_all<size_t>();
  const size_t bytes = channel.receive<size_t>();
  const auto memory = aligned_block(bytes), scratch = aligned_block(kernel->scratch_bytes);
  channel.read(memory.get(), bytes);
  std::memset(scratch.get(), 0xff, kernel->scratch_bytes);  // NaNs, for whoever reads it before writing
  std::vector<char*> data;
  for (const size_t start : starts) data.push_back(memory.get() + start);
  channel.send(kernel->run(data.data(), scratch.get()));
  channel.send_all(memory.get(), bytes);
}

}  // namespace

int main(int, char** arguments) {
  void* const library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const auto find = reinterpret_cast<decltype(&fastexec_find_kernel)>(dlsym(library, "fastexec_find_kernel"));
  for (Message message; std::fflush(stdout), std::fread(&message, sizeof message, 1, stdin);) {
    if (message == kPrepare) prepare(find);
    if (message == kRun) run();
    if (message == kFree) delete channel.receive<const Kernel*>();
  }
}
