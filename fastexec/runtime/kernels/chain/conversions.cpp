// The steps that convert between dtypes, as c10::convert does.

#include "chain/steps.h"

namespace fastexec::chain {
namespace {

template <typename To, typename From>
struct Convert {
  template <typename V>
  FASTEXEC_INLINE auto operator()(V x) const {
    if constexpr (std::is_same_v<To, bool>) {
      return as_bools(x != 0);
    } else if constexpr (std::is_same_v<From, bool>) {
      using Whole =
          std::conditional_t<std::is_integral_v<To>, To, std::conditional_t<sizeof(To) == 4, int32_t, int64_t>>;
      return cast_lanes<Whole>(x) == 0 ? Vec<To>{} : splat<To>(1);
    } else if constexpr (std::is_floating_point_v<From> && std::is_same_v<To, uint8_t>) {
      return cast_lanes<To>(cast_lanes<int64_t>(x));
    } else if constexpr (std::is_floating_point_v<From> != std::is_floating_point_v<To> &&
                         std::min(sizeof(From), sizeof(To)) < 4) {
      return cast_lanes<To>(cast_lanes<int32_t>(x));
    } else {
      return cast_lanes<To>(x);
    }
  }
};

template <typename Visit>
Primitive for_unpacked(DType dtype, Visit visit) {
  if (dtype == DType::kBool) return visit(bool{});
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 ? for_floats(dtype, visit) : for_integers(dtype, visit);
}

template <typename Half>
Primitive find_for_half(DType to, DType from) {
  if (to == DType::kFloat32) return on_vectors<float, Half, 1>([](HalfBits bits) { return widen<Half>(bits); });
  return from == DType::kFloat32 ? on_vectors<Half, float, 1>([](Vec<float> x) { return narrow<Half>(x); })
                                 : Primitive{};
}

}  // namespace

// The 16-bit floats are converted only to and from float.
Primitive find_conversion(DType to, DType from) {
  if (to == from) return find_arithmetic(named("copy"), to);
  if (to == DType::kBFloat16 || from == DType::kBFloat16) return find_for_half<BFloat16>(to, from);
  if (to == DType::kFloat16 || from == DType::kFloat16) return find_for_half<Float16>(to, from);
  return for_unpacked(to, [&]<typename To>(To) {
    return for_unpacked(from, []<typename From>(From) {
      if constexpr (std::is_same_v<To, From>) {
        return Primitive{};
      } else {
        return on_vectors<To, From, 1>(Convert<To, From>{});
      }
    });
  });
}

}  // namespace fastexec::chain
