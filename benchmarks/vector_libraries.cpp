// The same loops on our vector layer and on each library whose headers the compiler finds. Prints JSON: for each loop
// and library, the nanoseconds for 1,024 floats and, for a function, its largest error in ulp.

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "arch/functions.h"

#if __has_include(<hwy/highway.h>)
#define HAS_HIGHWAY
#include <hwy/highway.h>
// This needs the header above.
#include <hwy/contrib/math/math-inl.h>
namespace highway = hwy::HWY_NAMESPACE;
#endif
#if __has_include(<xsimd/xsimd.hpp>)
#define HAS_XSIMD
#include <xsimd/xsimd.hpp>
#endif
#include <sleef.h>

using Floats = fastexec::Vec<float>;
constexpr int kCount = 1024, kLanes = fastexec::kLanes<float>;
alignas(64) float inputs[kCount], outputs[kCount];

template <typename Function>
void measure(const char* loop, const char* library, double (*exact)(double), Function function) {
  double best = 1e18, worst = 0;
  for (int round = 0; round < 200; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < 20; ++repeat) {
      for (int at = 0; at < kCount; at += kLanes)
        fastexec::store(outputs + at, Floats(function(fastexec::load(inputs + at))));
      asm volatile("" : : "r"(inputs), "r"(outputs) : "memory");
    }
    best =
        std::min(best, std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / 20);
  }
  for (int at = 0; at < kCount; ++at) {
    const double wanted = exact(inputs[at]);
    worst = std::max(worst, std::abs(outputs[at] - wanted) / std::ldexp(1., std::ilogb(wanted) - 23));
  }
  std::printf("{\"loop\": \"%s\", \"library\": \"%s\", \"ns\": %g, \"ulp\": %g}\n", loop, library, best, worst);
}

#if FASTEXEC_VECTOR_BYTES == 64
#define SLEEF(name, accuracy) Sleef_##name##f16_##accuracy
#else
#define SLEEF(name, accuracy) Sleef_##name##f8_##accuracy
#endif

#ifdef HAS_HIGHWAY
constexpr highway::ScalableTag<float> kTag;
#define ON_HIGHWAY(name, exact, ...)                 \
  measure(name, "Highway", exact, [](Floats given) { \
    const highway::Vec<decltype(kTag)> x{given};     \
    return (__VA_ARGS__).raw;                        \
  })
#else
#define ON_HIGHWAY(...)
#endif

#ifdef HAS_XSIMD
using Batch = xsimd::batch<float>;
#define ON_XSIMD(name, exact, ...)                 \
  measure(name, "xsimd", exact, [](Floats given) { \
    const Batch x(given);                          \
    return (__VA_ARGS__).data;                     \
  })
#else
#define ON_XSIMD(...)
#endif

// SLEEF's is the fastest of its forms that are within 3.5 ulp.
#define FUNCTION(name, accuracy)                                                         \
  measure(#name, "fastexec", std::name, [](Floats x) { return fastexec::name(x); });     \
  measure(#name, "SLEEF", std::name, [](Floats x) { return SLEEF(name, accuracy)(x); }); \
  ON_XSIMD(#name, std::name, xsimd::name(x))

int main() {
  for (int at = 0; at < kCount; ++at) inputs[at] = 0.01f + at * 379 % kCount * 0.0049f;
  constexpr auto arithmetic = +[](double x) { return std::min((x * x + 1) * x + 1, 6.); };
  measure("arithmetic", "fastexec", arithmetic, [](Floats x) {
    using namespace fastexec;
    return at_most(multiply_add(multiply_add(x, x, splat(1.f)), x, splat(1.f)), splat(6.f));
  });
  ON_HIGHWAY("arithmetic", arithmetic, Min(MulAdd(MulAdd(x, x, Set(kTag, 1)), x, Set(kTag, 1)), Set(kTag, 6)));
  ON_XSIMD("arithmetic", arithmetic, min(fma(fma(x, x, Batch(1)), x, Batch(1)), Batch(6)));
  FUNCTION(exp, u10);
  ON_HIGHWAY("exp", std::exp, highway::Exp(kTag, x));
  FUNCTION(log, u35);
  ON_HIGHWAY("log", std::log, highway::Log(kTag, x));
  FUNCTION(tanh, u35);
  ON_HIGHWAY("tanh", std::tanh, highway::Tanh(kTag, x));
  FUNCTION(sin, u35);
  ON_HIGHWAY("sin", std::sin, highway::Sin(kTag, x));
  FUNCTION(erf, u10);
}
