"""The limits of this machine, measured on one thread: ``python -m benchmarks.limits``."""

import ctypes
import functools
import time
from collections.abc import Callable

import torch
from torch._inductor.codecache import CppCodeCache

SOURCE = """
#include <torch/csrc/inductor/cpp_prefix.h>
#include <ATen/cpu/vec/vec.h>
#include <cstring>

using Vec = at::vec::Vectorized<float>;

// Enough independent chains to hide an FMA's latency, and few enough for 16 registers. Returns the FLOPs done.
extern "C" int64_t multiply_add(float* data, int64_t rounds) {
  constexpr int chains = 12;
  Vec sums[chains];
  for (int i = 0; i < chains; ++i) sums[i] = Vec(data[i]);
  const Vec factor(data[chains]), offset(data[chains + 1]);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < chains; ++i) sums[i] = at::vec::fmadd(sums[i], factor, offset);
  }
  for (int i = 1; i < chains; ++i) sums[0] = sums[0] + sums[i];
  sums[0].store(data);
  return rounds * chains * Vec::size() * 2;
}

// The same for bytes, with sums of 32 bits. Returns the multiply-adds done, or 0 on a processor that is not x86.
extern "C" int64_t multiply_add_bytes(float* data, int64_t rounds) {
#ifdef __AVX2__
  using Words = int32_t __attribute__((vector_size(sizeof(Vec))));
  Words sums[12] = {}, factor, products;
  std::memcpy(&factor, data, sizeof factor);
  const bool has_vnni = __builtin_cpu_supports("avx512vnni");
  for (int64_t round = 0; round < rounds && has_vnni; ++round) {
#pragma GCC unroll 12
    for (Words& sum : sums) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor));
  }
  for (int64_t round = 0; round < rounds && !has_vnni; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) {
      asm volatile("vpmaddubsw %1, %1, %0; vpmaddwd %1, %0, %0" : "=&v"(products) : "v"(factor));
      asm volatile("vpaddd %1, %0, %0" : "+v"(products) : "v"(factor));
    }
  }
  return rounds * 12 * sizeof(Words);
#else
  return 0;
#endif
}

// Reads the data as `Streams` interleaved parts, prefetching `Ahead` floats on in each. Returns the bytes read.
template <int Streams, int Ahead>
static int64_t read_streams(const float* data, int64_t count, int64_t rounds, float* result) {
  constexpr int step = 8 / Streams * Vec::size();
  const int64_t length = count / Streams / step * step;
  Vec sums[8];
  for (Vec& sum : sums) sum = Vec(0.f);
  for (int64_t round = 0; round < rounds; ++round) {
    for (int64_t start = 0; start < length; start += step) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const float* source = data + i % Streams * length + start + i / Streams * Vec::size();
        if (Ahead > 0) __builtin_prefetch(source + Ahead);
        sums[i] = sums[i] + Vec::loadu(source);
      }
    }
  }
  for (int i = 1; i < 8; ++i) sums[0] = sums[0] + sums[i];
  sums[0].store(result);
  return rounds * length * Streams * sizeof(float);
}

extern "C" int64_t read_memory(int pattern, const float* data, int64_t count, int64_t rounds, float* result) {
  constexpr decltype(&read_streams<1, 0>) patterns[] = {
      read_streams<1, 0>, read_streams<1, 1024>, read_streams<4, 0>, read_streams<4, 256>, read_streams<8, 256>};
  return patterns[pattern](data, count, rounds, result);
}
"""
READ_PATTERNS = 5
SMALLEST_READ = 512  # bytes: one step of the loop


@functools.cache
def _library() -> ctypes.CDLL:
    library = CppCodeCache.load(SOURCE)
    address, count = ctypes.c_void_p, ctypes.c_int64
    library.multiply_add.argtypes = library.multiply_add_bytes.argtypes = [address, count]
    library.read_memory.argtypes = [ctypes.c_int, address, count, count, address]
    library.multiply_add.restype = library.multiply_add_bytes.restype = library.read_memory.restype = count
    return library


def _best_rate(work: Callable[[], int], repeats: int) -> float:
    rates = []
    for _ in range(repeats):
        start = time.perf_counter()
        amount = work()
        rates.append(amount / (time.perf_counter() - start))
    return max(rates)


@functools.cache
def fma_rate() -> float:
    """Float32 FLOP/s of one thread that does nothing but fused multiply-adds."""
    data = torch.full((64,), 0.5)
    return _best_rate(functools.partial(_library().multiply_add, data.data_ptr(), 1_000_000), repeats=20)


@functools.cache
def int8_rate() -> float:
    """Multiply-adds/s of int8 on one thread, by VNNI or else by the three instructions that stand for it. 0 off x86."""
    data = torch.full((64,), 0.5)
    return _best_rate(functools.partial(_library().multiply_add_bytes, data.data_ptr(), 1_000_000), repeats=20)


@functools.cache
def read_bandwidth(nbytes: int) -> float:
    """Bytes/s at which one thread rereads a working set of ``nbytes``, in the best of several orders."""
    nbytes = max(nbytes, SMALLEST_READ)
    data, result = torch.ones(nbytes // 4), torch.empty(64)
    arguments = data.data_ptr(), data.numel(), max(1, 2**27 // nbytes), result.data_ptr()
    return max(
        _best_rate(functools.partial(_library().read_memory, pattern, *arguments), repeats=5)
        for pattern in range(READ_PATTERNS)
    )


if __name__ == "__main__":
    print(f"FMA: {fma_rate() / 1e9:.0f} GFLOP/s")
    print(f"int8: {int8_rate() / 1e9:.0f} G multiply-adds/s")
    for kilobytes in (32, 512, 8192, 43_000, 330_000):
        print(f"reading {kilobytes} KB: {read_bandwidth(kilobytes * 1024) / 1e9:.0f} GB/s")
