// What proxy.cpp and server.cpp say to each other. Both sides are little-endian and have 64-bit pointers.
//
// kPrepare  the name, the operands' layouts, ints, floats, threads, has_rival  ->  a kernel or 0, and its work
// kRun      a kernel, where each operand starts, the bytes of all operands     ->  whether it ran, and those bytes
// kFree     a kernel

#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernel.h"

enum Message : int { kPrepare, kRun, kFree };

struct Channel {
  FILE *in, *out;

  template <class T>
  void send(const T& value) {
    std::fwrite(&value, sizeof value, 1, out);
  }

  template <class T>
  void send_all(const T* values, size_t count) {
    send(count);
    std::fwrite(values, sizeof(T), count, out);
  }

  template <class T>
  T receive() {
    T value;
    read(&value, sizeof value);
    return value;
  }

  template <class T>
  std::vector<T> receive_all() {
    std::vector<T> values(receive<size_t>());
    read(values.data(), values.size() * sizeof(T));
    return values;
  }

  void read(void* to, size_t bytes) {
    std::fflush(out);
    if (std::fread(to, 1, bytes, in) != bytes) std::abort();  // the other side has crashed
  }
};
