#include "common/staging.h"

#include <utility>

namespace fastexec {
namespace {

template <typename Stored>
using Bits = std::conditional_t<is_half<Stored>, uint16_t, Stored>;

template <int... Picks, typename V>
FASTEXEC_INLINE V pick_lanes(V low, V high) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, Picks...);
#else
  return __builtin_shuffle(low, high, decltype(low < high){Picks...});
#endif
}

template <typename Stored, typename T, typename = std::make_integer_sequence<int, kLanes<T>>>
struct Mover;

template <typename Stored, typename T, int... Lane>
struct Mover<Stored, T, std::integer_sequence<int, Lane...>> {
  static constexpr Index kCount = kLanes<T>, kSize = sizeof(Stored);
  static constexpr bool kGathers = sizeof(T) > 1, kShuffles = kGathers && std::is_same_v<Stored, T>;
  using Raw = Vec<Bits<Stored>, kCount * kSize>;

  static FASTEXEC_INLINE Vec<T> widened(Raw raw) {
    if constexpr (is_half<Stored>) {
      return widen<Stored>(raw);
    } else {
      return __builtin_convertvector(raw, Vec<T>);
    }
  }

  static FASTEXEC_INLINE Raw narrowed(Vec<T> value) {
    if constexpr (is_half<Stored>) {
      return narrow<Stored>(value);
    } else {
      return __builtin_convertvector(value, Raw);
    }
  }

  // Whether it is the transpose of a contiguous matrix of two columns, as the logits of two classes are.
  static bool is_pairs(const Patch& patch) {
    return patch.rows == 2 && patch.row_stride == kSize && patch.column_stride == 2 * kSize;
  }

  static void fetch(T* to, const char* from, const Patch& patch) {
    const auto [rows, row_stride, columns, stride] = patch;
    const Index pitch = round_up(columns, kCount);
    Index start = 0;
    if constexpr (kShuffles) {
      for (const bool pairs = is_pairs(patch); pairs && start + kCount <= columns; start += kCount) {
        const auto low = read<Vec<T>>(from + start * stride), high = read<Vec<T>>(from + start * stride + kVectorBytes);
        store(to + start, pick_lanes<2 * Lane...>(low, high));
        store(to + pitch + start, pick_lanes<2 * Lane + 1 ...>(low, high));
      }
    }
    for (Index row = 0; row < rows && start < columns; ++row, to += pitch, from += row_stride) {
      Index at = start;
      if (stride == kSize) {
        for (; at + kCount <= columns; at += kCount) store(to + at, widened(read<Raw>(from + at * kSize)));
      } else if constexpr (kGathers) {
        for (; at + kCount <= columns; at += kCount) {
          store(to + at, widened(Raw{read<Bits<Stored>>(from + (at + Lane) * stride)...}));
        }
      }
      if (at < columns) store(to + pitch - kCount, Vec<T>{});  // stale padding could be subnormal, and so slow
      for (; at < columns; ++at) to[at] = read_wide(reinterpret_cast<const Stored*>(from + at * stride));
    }
  }

  static void put(char* to, const T* from, const Patch& patch) {
    const auto [rows, row_stride, columns, stride] = patch;
    const Index pitch = round_up(columns, kCount);
    Index start = 0;
    if constexpr (kShuffles) {
      for (const bool pairs = is_pairs(patch); pairs && start + kCount <= columns; start += kCount) {
        const Vec<T> first = load(from + start), second = load(from + pitch + start);
        write(to + start * stride, pick_lanes<Lane / 2 + Lane % 2 * kCount...>(first, second));
        write(to + start * stride + kVectorBytes,
              pick_lanes<(Lane + kCount) / 2 + Lane % 2 * kCount...>(first, second));
      }
    }
    for (Index row = 0; row < rows && start < columns; ++row, to += row_stride, from += pitch) {
      Index at = start;
      if (stride == kSize) {
        for (; at + kCount <= columns; at += kCount) write(to + at * kSize, narrowed(load(from + at)));
      } else if constexpr (kGathers) {
        for (; at + kCount <= columns; at += kCount) {
          const Raw raw = narrowed(load(from + at));
          (write<Bits<Stored>>(to + (at + Lane) * stride, raw[Lane]), ...);
        }
      }
      for (; at < columns; ++at) write_narrow(reinterpret_cast<Stored*>(to + at * stride), Wide<Stored>(from[at]));
    }
  }
};

template <typename T>
void put_positions(char* to, const T* from, const Patch& patch) {
  const Index pitch = round_up(patch.columns, kLanes<T>);
  for (Index row = 0; row < patch.rows; ++row, to += patch.row_stride, from += pitch) {
    for (Index at = 0; at < patch.columns; ++at) write(to + at * patch.column_stride, static_cast<int64_t>(from[at]));
  }
}

template <typename Stored, typename T>
void choose(Staging<T>& staging) {
  staging.fetch = Mover<Stored, T>::fetch;
  staging.put = Mover<Stored, T>::put;
  staging.converts = !std::is_same_v<Stored, T>;
}

}  // namespace

template <typename T>
Staging<T>::Staging(DType stored) {
  if constexpr (std::is_floating_point_v<T>) {
    if (stored == DType::kFloat32) choose<float>(*this);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (stored == DType::kBFloat16) choose<BFloat16>(*this);
    if (stored == DType::kFloat16) choose<Float16>(*this);
  }
  if constexpr (std::is_same_v<T, double>) {
    if (stored == DType::kFloat64) choose<double>(*this);
  }
  if constexpr (std::is_integral_v<T>) {
    if (stored == DType::kBool) choose<uint8_t>(*this);
  }
  if constexpr (std::is_same_v<T, int64_t>) {
    if (stored == DType::kInt64) choose<int64_t>(*this);
  }
}

template <typename T>
Staging<T> Staging<T>::positions(DType stored) {
  Staging staging;
  staging.put = stored == DType::kInt64 ? put_positions<T> : nullptr;
  staging.converts = true;
  return staging;
}

template struct Staging<float>;
template struct Staging<double>;
template struct Staging<int64_t>;
template struct Staging<uint8_t>;

}  // namespace fastexec
