// Kernels for random draws. They take their numbers from torch's default generator by torch's own distributions, and
// spare a small draw the dispatcher, which takes far longer than the draw.
//
// How an operator uses the generator differs between builds of torch. So each kernel is compared with its operator
// once, on a generator of its own, and declines all calls if they differ.

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/DistributionsHelper.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/normal_native.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "kernels/kernel.h"

namespace fastexec::draws {

using Generator = at::CPUGeneratorImpl;

// A copy of a generator's engine, whose code is inlined. That repays the copying from a few dozen numbers on.
struct LocalEngine {
  static constexpr Index kFewestNumbers = 64;
  at::mt19937 engine;

  uint32_t random() { return engine(); }
  uint64_t random64() {
    const uint64_t high = engine();
    return high << 32 | engine();
  }
};

// By a table, since a branch would be mispredicted all the time.
template <class T>
T as_number(bool truth) {
  static constexpr T kNumbers[] = {0, 1};
  return kNumbers[truth];
}

// What a draw knows when it is prepared. Its operands are contiguous.
struct Shape {
  Index count;       // of the results
  Index categories;  // the length of a row of weights
  Index low, high;
  double probability;
};

// Each kind of draw has `fill`, which returns false before drawing if torch would raise, and `by_torch`, which gives
// what torch makes of the same operand. That operand has `Shape::count` rows.

template <class T>
struct Uniform {
  using Result = T;
  static bool fill(const Shape& shape, T* out, const T*, auto* generator) {
    std::generate_n(out, shape.count, [&] { return at::uniform_real_distribution<T>(0, 1)(generator); });
    return true;
  }
  static at::Tensor by_torch(const Shape&, const at::Tensor& operand, at::Generator generator) {
    return operand.uniform_(0, 1, generator);
  }
};

template <class T>
struct Normal {
  using Result = T;
  static bool fill(const Shape& shape, T* out, const T*, Generator* generator) {
    std::generate_n(out, shape.count, [&] { return static_cast<T>(at::normal_distribution<double>(0, 1)(generator)); });
    return true;
  }
  static at::Tensor by_torch(const Shape&, const at::Tensor& operand, at::Generator generator) {
    return operand.normal_(0, 1, generator);
  }
};

template <class T>
struct Bernoulli {
  using Result = T;
  static bool fill(const Shape& shape, T* out, const T*, auto* generator) {
    at::uniform_real_distribution<double> uniform(0, 1);
    for (Index at = 0; at < shape.count; ++at) out[at] = as_number<T>(uniform(generator) < shape.probability);
    return true;
  }
  static at::Tensor by_torch(const Shape& shape, const at::Tensor& operand, at::Generator generator) {
    return operand.bernoulli_(shape.probability, generator);
  }
};

template <class T>
struct BernoulliEach {
  using Result = T;
  static bool fill(const Shape& shape, T* out, const T* chances, auto* generator) {
    if (!std::all_of(chances, chances + shape.count, [](T chance) { return chance >= 0 && chance <= 1; })) return false;
    at::uniform_real_distribution<T> uniform(0, 1);
    for (Index at = 0; at < shape.count; ++at) out[at] = as_number<T>(uniform(generator) < chances[at]);
    return true;
  }
  static at::Tensor by_torch(const Shape&, const at::Tensor& operand, at::Generator generator) {
    return operand.bernoulli(generator);
  }
};

template <class T>
struct Integer {
  using Result = int64_t;
  static bool fill(const Shape& shape, int64_t* out, const T*, auto* generator) {
    at::uniform_int_from_to_distribution<int64_t> die(shape.high - shape.low, shape.low);
    for (Index at = 0; at < shape.count; ++at) out[at] = die(generator);
    return true;
  }
  static at::Tensor by_torch(const Shape& shape, const at::Tensor& operand, at::Generator generator) {
    return operand.to(c10::kLong).random_(shape.low, shape.high, generator);
  }
};

// Each row's category is the one whose weight is largest after division by an exponential draw.
template <class T>
struct Category {
  using Result = int64_t;
  static bool fill(const Shape& shape, int64_t* out, const T* weights, auto* generator) {
    const Index length = shape.categories;
    const auto is_weight = [](T weight) { return weight >= 0 && weight < std::numeric_limits<T>::infinity(); };
    for (const T* row = weights; row < weights + shape.count * length; row += length) {
      if (!std::all_of(row, row + length, is_weight) || *std::max_element(row, row + length) == 0) return false;
    }
    for (Index row = 0; row < shape.count; ++row) {
      T best = -1;
      for (Index at = 0; at < length; ++at) {
        const T score = *weights++ / static_cast<T>(at::exponential_distribution<double>(1)(generator));
        if (!(score <= best) && !std::isnan(best)) best = score, out[row] = at;  // as in argmax, NaN wins
      }
    }
    return true;
  }
  static at::Tensor by_torch(const Shape&, const at::Tensor& operand, at::Generator generator) {
    return operand.multinomial(1, false, generator);
  }
};

template <template <class> class Kind, class T>
class Draw : public Kernel {
 public:
  using Result = typename Kind<T>::Result;
  static constexpr bool kHasRows = std::is_same_v<Kind<T>, Category<T>>;

  Draw(const Shape& shape, bool has_operand) : shape_(shape), has_operand_(has_operand) {
    work = 20 * shape.count * shape.categories;
  }

  bool run(char* const* data, char*) const noexcept override {
    Generator* const generator = at::detail::getDefaultCPUGenerator().get<Generator>();
    const std::lock_guard lock(generator->mutex_);
    const T* operand = has_operand_ ? reinterpret_cast<const T*>(data[1]) : nullptr;
    return fill(shape_, reinterpret_cast<Result*>(data[0]), operand, generator);
  }

  static bool agrees_with_torch() {
    static const bool agrees = agrees_for(13) && (kIsNormal || agrees_for(LocalEngine::kFewestNumbers));
    return agrees;
  }

 private:
  // Normal numbers are made in pairs, of which the generator itself keeps the second.
  static constexpr bool kIsNormal = std::is_same_v<Kind<T>, Normal<T>>;

  static bool fill(const Shape& shape, Result* out, const T* operand, Generator* generator) {
    if constexpr (!kIsNormal) {
      if (shape.count * shape.categories >= LocalEngine::kFewestNumbers) {
        LocalEngine local{generator->engine()};
        const bool has_drawn = Kind<T>::fill(shape, out, operand, &local);
        generator->set_engine(local.engine);
        return has_drawn;
      }
    }
    return Kind<T>::fill(shape, out, operand, generator);
  }

  static bool agrees_for(Index count) {
    const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set, c10::default_excluded_set);
    const Shape shape{count, kHasRows ? 5 : 1, -3, 40, 0.3};
    const at::Tensor operand = at::detail::empty_cpu({shape.count, shape.categories}, c10::CppTypeToScalarType<T>());
    T* const chances = operand.mutable_data_ptr<T>();
    for (Index at = 0; at < operand.numel(); ++at) chances[at] = T(at % 7 + 1) / 8;
    at::Generator ours = at::detail::createCPUGenerator(1), torchs = at::detail::createCPUGenerator(1);
    std::vector<Result> drawn(shape.count);
    fill(shape, drawn.data(), chances, ours.get<Generator>());
    const at::Tensor expected = Kind<T>::by_torch(shape, operand, torchs);
    return std::memcmp(drawn.data(), expected.const_data_ptr(), drawn.size() * sizeof(Result)) == 0 &&
           ours.get<Generator>()->random64() == torchs.get<Generator>()->random64();
  }

  const Shape shape_;
  const bool has_operand_;
};

// torch draws this many normal numbers or more by another method, whose last bits depend on its vector code.
constexpr Index kManyNormals = 16;

// Calls that very code, which lies below the dispatcher.
template <class T>
class ManyNormals : public Kernel {
 public:
  explicit ManyNormals(Index count) : count_(count) { work = 20 * count; }

  bool run(char* const* data, char*) const noexcept override {
    try {
      c10::Storage storage({}, count_ * sizeof(T), c10::DataPtr(data[0], c10::kCPU));
      at::Tensor out = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU,
                                                                caffe2::TypeMeta::Make<T>());
      out.unsafeGetTensorImpl()->set_sizes_contiguous(count_);
      at::native::normal_(out, 0, 1, std::nullopt);
      return true;
    } catch (const std::exception&) {  // it has run out of memory, before drawing
      return false;
    }
  }

 private:
  const Index count_;
};

template <template <class> class Kind, class T>
std::unique_ptr<Kernel> prepare_for(const Request& request) {
  constexpr Index kLongestRow = 1 << 12;  // torch's division and argmax are vectorised, which pays beyond this
  const Layout& last = request.operands[request.operand_count - 1];
  Shape shape{request.operands[0].numel(), Draw<Kind, T>::kHasRows ? last.sizes[last.rank - 1] : 1, 0, 0, 0};
  if (request.int_count == 2) shape.low = request.ints[0], shape.high = request.ints[1];
  if (request.float_count == 1) shape.probability = request.floats[0];
  if (std::is_same_v<Kind<T>, Normal<T>> && shape.count >= kManyNormals) {
    return std::make_unique<ManyNormals<T>>(shape.count);
  }
  if (shape.count == 0 || shape.categories == 0 || shape.categories > kLongestRow) return nullptr;
  if (!Draw<Kind, T>::agrees_with_torch()) return nullptr;
  return std::make_unique<Draw<Kind, T>>(shape, request.operand_count == 2);
}

template <template <class> class Kind>
std::unique_ptr<Kernel> prepare(const Request& request) {
  const bool is_double = request.operands[request.operand_count - 1].dtype == DType::kFloat64;
  return is_double ? prepare_for<Kind, double>(request) : prepare_for<Kind, float>(request);
}

// Returns null for any other name.
inline Prepare find(std::string_view name) {
  if (name == "draw_uniform") return prepare<Uniform>;
  if (name == "draw_normal") return prepare<Normal>;
  if (name == "draw_bernoulli") return prepare<Bernoulli>;
  if (name == "draw_bernoulli_each") return prepare<BernoulliEach>;
  if (name == "draw_integer") return prepare<Integer>;
  return name == "draw_category" ? prepare<Category> : nullptr;
}

}  // namespace fastexec::draws
