// The steps whose results are exactly defined: IEEE arithmetic, integer work, comparisons and choices.

#include "chain/steps.h"

namespace fastexec::chain {
namespace {

template <size_t Arity, typename F>
Primitive cheap(DType dtype, F function) {
  return for_floats(dtype, [&]<typename T>(T) { return chained<T, Arity>(function); });
}

template <size_t Arity, typename F>
Primitive of_integers(DType dtype, F function) {
  return for_integers(dtype, [&]<typename T>(T) { return on_vectors<T, T, Arity>(function); });
}

// A primitive that treats all dtypes of one size alike, on unsigned lanes, which also wrap as torch's integers do.
template <typename Make>
Primitive by_size(DType dtype, Make make) {
  const Index size = size_of(dtype);
  Primitive found = size == 1   ? make(uint8_t{})
                    : size == 2 ? make(uint16_t{})
                    : size == 4 ? make(uint32_t{})
                                : make(uint64_t{});
  found.out = dtype;
  std::ranges::fill(found.in, dtype);
  return found;
}

template <size_t Arity, typename F>
Primitive of_bits(DType dtype, F function) {
  return by_size(dtype, [&]<typename T>(T) { return on_vectors<T, T, Arity>(function); });
}

bool is_integer(DType dtype) { return dtype == DType::kInt64 || dtype >= DType::kInt32; }

template <size_t Arity, typename F>
Primitive wrapping(DType dtype, F function) {
  return is_integer(dtype) ? of_bits<Arity>(dtype, function) : cheap<Arity>(dtype, function);
}

template <typename F>
Primitive comparison(DType dtype, F) {
  const auto make = []<typename T>(T) {
    return on_vectors<bool, T, 2>([](auto a, auto b) { return as_bools(F{}(a, b)); });
  };
  return is_integer(dtype) ? for_integers(dtype, make) : for_floats(dtype, make);
}

template <typename F>
Primitive integer_division(DType dtype, F function) {
  return for_integers(dtype, [&]<typename T>(T) {
    return on_numbers<T, 2>(function, [](T a, T b) {
      return b == 0 || (std::is_signed_v<T> && b == T(-1) && a == std::numeric_limits<T>::min());
    });
  });
}

template <Towards Way>
Primitive rounding(DType dtype) {
  return for_floats(dtype, []<typename T>(T) { return on_vectors<T, T, 1>([](auto x) { return rounded<Way>(x); }); });
}

// Which of two zeros of different signs ATen gives depends on their position, so that is left to it.
template <typename F>
Primitive extreme(DType dtype, F) {
  return for_floats(dtype, []<typename T>(T) {
    using Bits = typename Format<Vec<T>>::Bits;
    return refusing<T, 2>([](auto a, auto b) { return b != b ? b : F{}(a, b); },
                          [](auto a, auto b) { return (a == b) & ((Bits)a != (Bits)b); });
  });
}

Primitive choice(DType dtype) {
  Primitive found = by_size(dtype, []<typename T>(T) {
    const auto choose = [](auto condition, auto a, auto b) { return cast_lanes<T>(condition) == 0 ? b : a; };
    return OnVectors<decltype(choose), T, bool, T, T>::kPrimitive;
  });
  found.in[0] = DType::kBool;
  return found;
}

template <typename T, size_t Which>
FASTEXEC_INLINE Index run_links(const Step& step, Frame frame, Index at, Index count) {
  constexpr Index width = kChainWidths[Which] * kLanes<T>;
  for (; at + width - kLanes<T> < count; at += width) {
    [&]<size_t... Each>(std::index_sequence<Each...>) {
      Chain<T, Which>::enter(step.links, frame, at, Repeated<Vec<T>, Each>{}...);
    }(std::make_index_sequence<kChainWidths[Which]>{});
  }
  return at;
}

template <typename T>
__attribute__((flatten)) bool run_chain(const Step& step, Frame frame, Index count) {
  run_links<T, 2>(step, frame, run_links<T, 1>(step, frame, run_links<T, 0>(step, frame, 0, count), count), count);
#ifdef __AVX2__
  // g++ leaves this out around calls that take vectors. Without it, later SSE code such as MKL's runs at half speed.
  _mm256_zeroupper();
#endif
  return true;
}

template <typename T, size_t... Which>
ChainParts parts_of(std::index_sequence<Which...>) {
  using Code = void (*)();
  static const LinkCode load = {reinterpret_cast<Code>(Chain<T, Which>::load_link)...};
  static const LinkCode store = {reinterpret_cast<Code>(Chain<T, Which>::template store_link<false>)...};
  static const LinkCode last_store = {reinterpret_cast<Code>(Chain<T, Which>::template store_link<true>)...};
  return {run_chain<T>, &load, &store, &last_store};
}

}  // namespace

ChainParts chain_parts(DType dtype) {
  constexpr auto widths = std::make_index_sequence<std::size(kChainWidths)>{};
  return dtype == DType::kFloat32 ? parts_of<float>(widths) : parts_of<double>(widths);
}

Primitive find_arithmetic(Index name, DType dtype) {
  const bool integer = is_integer(dtype);
  switch (name) {
    case named("copy"):
      if (dtype == DType::kFloat32 || dtype == DType::kFloat64) return cheap<1>(dtype, [](auto x) { return x; });
      return of_bits<1>(dtype, [](auto x) { return x; });
    case named("add"):
      return wrapping<2>(dtype, [](auto a, auto b) { return a + b; });
    case named("sub"):
      return wrapping<2>(dtype, [](auto a, auto b) { return a - b; });
    case named("mul"):
      return wrapping<2>(dtype, [](auto a, auto b) { return a * b; });
    case named("square"):
      return wrapping<1>(dtype, [](auto x) { return x * x; });
    case named("neg"):
      return wrapping<1>(dtype, [](auto x) { return -x; });
    case named("div"):
      return cheap<2>(dtype, [](auto a, auto b) { return a / b; });
    case named("sqrt"):
      return cheap<1>(dtype, [](auto x) { return square_root(x); });
    case named("fma"):
      return cheap<3>(dtype, [](auto a, auto b, auto c) { return fused_multiply_add(a, b, c); });
    case named("abs"):
      if (integer) return of_integers<1>(dtype, [](auto x) { return x < 0 ? -x : x; });
      return cheap<1>(dtype, [](auto x) { return magnitude_of(x); });
    case named("at_least"):
      if (integer) return of_integers<2>(dtype, [](auto x, auto low) { return low > x ? low : x; });
      return cheap<2>(dtype, [](auto x, auto low) { return at_least(x, low); });
    case named("at_most"):
      if (integer) return of_integers<2>(dtype, [](auto x, auto high) { return high < x ? high : x; });
      return cheap<2>(dtype, [](auto x, auto high) { return at_most(x, high); });
    case named("maximum"):
      return extreme(dtype, [](auto a, auto b) { return at_least(a, b); });
    case named("minimum"):
      return extreme(dtype, [](auto a, auto b) { return at_most(a, b); });
    case named("if_positive"):
      return cheap<3>(dtype, [](auto x, auto a, auto b) { return x > 0 ? a : b; });
    case named("zero_up_to"):
      return cheap<3>(dtype, [](auto value, auto x, auto limit) { return x <= limit ? decltype(x){} : value; });
    case named("where"):
      return choice(dtype);
    case named("eq"):
      return comparison(dtype, [](auto a, auto b) { return a == b; });
    case named("ne"):
      return comparison(dtype, [](auto a, auto b) { return a != b; });
    case named("lt"):
      return comparison(dtype, [](auto a, auto b) { return a < b; });
    case named("le"):
      return comparison(dtype, [](auto a, auto b) { return a <= b; });
    case named("and"):
      return of_bits<2>(dtype, [](auto a, auto b) { return a & b; });
    case named("or"):
      return of_bits<2>(dtype, [](auto a, auto b) { return a | b; });
    case named("xor"):
      return of_bits<2>(dtype, [](auto a, auto b) { return a ^ b; });
    case named("round"):
      return rounding<Towards::kNearest>(dtype);
    case named("floor"):
      return rounding<Towards::kDown>(dtype);
    case named("ceil"):
      return rounding<Towards::kUp>(dtype);
    case named("trunc"):
      return rounding<Towards::kZero>(dtype);
    case named("trunc_divide"):
      return integer_division(dtype, [](auto a, auto b) { return a / b; });
    case named("floor_divide"):
      return integer_division(dtype, [](auto a, auto b) { return a / b - ((a % b != 0) & ((a ^ b) < 0)); });
    case named("fmod"):
      return integer_division(dtype, [](auto a, auto b) { return a % b; });
    case named("remainder"):
      return integer_division(dtype, [](auto a, auto b) { return a % b + b * ((a % b != 0) & ((a ^ b) < 0)); });
    default:
      return {};
  }
}

}  // namespace fastexec::chain
