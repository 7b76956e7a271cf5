// Turns a function of vectors or of numbers into a primitive of the chain kernel.

#pragma once

#include <algorithm>
#include <utility>

#include "arch/lanes.h"
#include "chain/chain.h"

namespace fastexec::chain {

template <typename T>
constexpr DType dtype_of() {
  constexpr bool matches[] = {std::is_same_v<T, bool>,    std::is_same_v<T, int64_t>,  std::is_same_v<T, float>,
                              std::is_same_v<T, double>,  std::is_same_v<T, BFloat16>, std::is_same_v<T, Float16>,
                              std::is_same_v<T, int32_t>, std::is_same_v<T, int16_t>,  std::is_same_v<T, int8_t>,
                              std::is_same_v<T, uint8_t>};
  return static_cast<DType>(std::ranges::find(matches, true) - matches);
}

// The type of a lane that holds a T.
template <typename T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, std::conditional_t<is_half<T>, uint16_t, T>>;

template <typename T, size_t>
using Repeated = T;

// Each returns visit(T{}) if the dtype is of its kind.
template <typename Visit>
Primitive for_floats(DType dtype, Visit visit) {
  return dtype == DType::kFloat32 ? visit(float{}) : dtype == DType::kFloat64 ? visit(double{}) : Primitive{};
}

template <typename Visit>
Primitive for_integers(DType dtype, Visit visit) {
  if (dtype == DType::kInt64) return visit(int64_t{});
  if (dtype == DType::kInt32) return visit(int32_t{});
  if (dtype == DType::kInt16) return visit(int16_t{});
  if (dtype == DType::kInt8) return visit(int8_t{});
  return dtype == DType::kUInt8 ? visit(uint8_t{}) : Primitive{};
}

// Calls visit(where the result goes, operands...) for each `Lanes` elements of a tile.
template <Index Lanes, typename Out, typename... In, typename Visit, size_t... Which>
FASTEXEC_INLINE void sweep(const Step& step, Frame frame, Index count, Visit visit, std::index_sequence<Which...>) {
  char* const out = step.out.start(frame);
  const char* const in[] = {step.in[Which].start(frame)...};
  const Index masks[] = {step.in[Which].mask...};
  Index at = 0;
  do {
    visit(out + at * sizeof(Out),
          read<Vec<Stored<In>, Lanes * sizeof(In)>>(in[Which] + (at & masks[Which]) * sizeof(In))...);
  } while ((at += Lanes) < count);
}

template <typename F, typename Out, typename... In>
struct OnVectors {
  static constexpr Index kCount = kVectorBytes / std::max({sizeof(Out), sizeof(In)...});

  __attribute__((flatten)) static bool run(const Step& step, Frame frame, Index count) {
    const auto visit = [](char* out, auto... operands) {
      static_assert(sizeof(F{}(operands...)) == kCount * sizeof(Out));
      write(out, F{}(operands...));
    };
    sweep<kCount, Out, In...>(step, frame, count, visit, std::index_sequence_for<In...>{});
    return true;
  }

  static constexpr Primitive kPrimitive{run, sizeof...(In), dtype_of<Out>(), {dtype_of<In>()...}, kCount};
};

template <typename Out, typename In, size_t Arity, typename F>
constexpr Primitive on_vectors(F, int cost = 1) {
  Primitive primitive = []<size_t... Which>(std::index_sequence<Which...>) {
    return OnVectors<F, Out, Repeated<In, Which>...>::kPrimitive;
  }(std::make_index_sequence<Arity>{});
  primitive.cost = cost;
  return primitive;
}

// `Refuses` takes the same vectors as F, and gives the mask of the lanes that are left to ATen.
template <typename T, size_t Arity, typename F, typename Refuses>
constexpr Primitive refusing(F, Refuses, int cost = 1) {
  return []<size_t... Which>(int cost, std::index_sequence<Which...>) {
    const Run run = [](const Step& step, Frame frame, Index count) __attribute__((flatten)) {
      decltype(Vec<T>{} < 0) refused{};
      const auto visit = [&](char* out, auto... operands) {
        refused |= Refuses{}(operands...);
        write(out, F{}(operands...));
      };
      sweep<kLanes<T>, T, Repeated<T, Which>...>(step, frame, count, visit, std::index_sequence<Which...>{});
      return !any_lane(refused);
    };
    return Primitive{run, Arity, dtype_of<T>(), {dtype_of<Repeated<T, Which>>()...}, kLanes<T>, cost};
  }(cost, std::make_index_sequence<Arity>{});
}

inline constexpr auto kRefusesNothing = [](auto...) { return false; };

// F takes numbers. `Refuses` takes the same, and says whether they are left to ATen.
template <typename T, size_t Arity, typename F, typename Refuses = decltype(kRefusesNothing)>
constexpr Primitive on_numbers(F, Refuses = {}) {
  return []<size_t... Which>(std::index_sequence<Which...>) {
    const Run run = [](const Step& step, Frame frame, Index count) {
      bool answered = true;
      const auto visit = [&](char* out, auto... operands) {
        if (Refuses{}(operands[0]...)) {
          answered = false;
        } else {
          write<T>(out, F{}(operands[0]...));
        }
      };
      sweep<1, T, Repeated<T, Which>...>(step, frame, count, visit, std::index_sequence<Which...>{});
      return answered;
    };
    return Primitive{run, Arity, dtype_of<T>(), {dtype_of<Repeated<T, Which>>()...}, 1, 50};
  }(std::make_index_sequence<Arity>{});
}

// The code of links that hold as many vectors as there are numbers in `Each`.
template <typename T, size_t Which, typename = std::make_index_sequence<kChainWidths[Which]>>
struct Chain;

template <typename T, size_t Which, size_t... Each>
struct Chain<T, Which, std::index_sequence<Each...>> {
  using V = Vec<T>;
  // Unlike `load`, this lets the compiler make it an operand of the arithmetic instruction.
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(1)));

  static FASTEXEC_INLINE void enter(const Link* link, Frame frame, Index at, Repeated<V, Each>... held) {
    reinterpret_cast<decltype(&load_link)>((*link->code)[Which])(link, frame, at, held...);
  }

  static FASTEXEC_INLINE T* address(const Place& place, Frame frame, Index at) {
    return reinterpret_cast<T*>(place.start(frame)) + (at & place.mask);
  }

  static void load_link(const Link* link, Frame frame, Index at, Repeated<V, Each>...) {
    const T* from = address(link->places[0], frame, at);
    enter(link + 1, frame, at, load(from + Each * kLanes<T>)...);
  }

  template <bool Last>
  static void store_link(const Link* link, Frame frame, Index at, Repeated<V, Each>... held) {
    T* to = address(link->places[0], frame, at);
    (store(to + Each * kLanes<T>, held), ...);
    if constexpr (!Last) enter(link + 1, frame, at, held...);
  }

  template <typename F, size_t Held, size_t... Operand>
  __attribute__((flatten)) static void step_link(const Link* link, Frame frame, Index at, Repeated<V, Each>... held) {
    const T* const from[] = {(Held == Operand ? nullptr : address(link->places[Operand], frame, at))...};
    enter(link + 1, frame, at, apply<F, Held, Operand...>(held, from, Each * kLanes<T>)...);
  }

  template <typename F, size_t Held, size_t... Operand>
  static FASTEXEC_INLINE V apply(V held, const T* const* from, Index skip) {
    return F{}((Held == Operand ? held : V(*reinterpret_cast<const Unaligned*>(from[Operand] + skip)))...);
  }
};

template <typename T, typename F, size_t Held, size_t... Operand>
inline const LinkCode kStepLink = {reinterpret_cast<void (*)()>(Chain<T, 0>::template step_link<F, Held, Operand...>),
                                   reinterpret_cast<void (*)()>(Chain<T, 1>::template step_link<F, Held, Operand...>),
                                   reinterpret_cast<void (*)()>(Chain<T, 2>::template step_link<F, Held, Operand...>)};

// A primitive that can also be a link of a chain.
template <typename T, size_t Arity, typename F>
constexpr Primitive chained(F function, int cost = 1) {
  Primitive primitive = on_vectors<T, T, Arity>(function, cost);
  [&]<size_t... Operand>(std::index_sequence<Operand...>) {
    ((primitive.links[Operand] = &kStepLink<T, F, Operand, Operand...>), ...);
  }(std::make_index_sequence<Arity>{});
  return primitive;
}

}  // namespace fastexec::chain
