// The kernel "fourier": the discrete Fourier transform of each line, in float32 or float64.
//
// Its operands are out and x. A line is the last dimension but one, and the last has the real and the imaginary part,
// or size 1 if the operand is real. The spectrum of a real line may be just its first half. Its ints are whether the
// transform is inverse, and the power of the square root of the length that the result is divided by.
//
// Each lane of a vector has a line of its own. Stockham's method takes one pass for each prime factor of the length, or
// for two twos, and leaves the result in order.

#include <cmath>
#include <numbers>

#include "arch/vector.h"
#include "common/nest.h"

namespace fastexec {
namespace {

template <typename V>
struct Complex {
  V real, imaginary;

  FASTEXEC_INLINE Complex operator+(Complex other) const { return {real + other.real, imaginary + other.imaginary}; }
  FASTEXEC_INLINE Complex operator-(Complex other) const { return {real - other.real, imaginary - other.imaginary}; }
  FASTEXEC_INLINE Complex times_minus_i() const { return {imaginary, -real}; }

  template <typename T>
  FASTEXEC_INLINE Complex operator*(Complex<T> factor) const {
    const V a = splat(factor.real), b = splat(factor.imaginary);
    return {multiply_add(real, a, -(imaginary * b)), multiply_add(real, b, imaginary * a)};
  }
};

template <typename T>
class Fourier final : public Kernel {
  using Element = Complex<Vec<T>>;
  static constexpr Index kWidth = kLanes<T>;

  // One of the two operands. The steps are in bytes.
  struct Side {
    Index length, step, imaginary_step;
    bool is_real;

    explicit Side(const Layout& layout)
        : length(layout.sizes[layout.rank - 2]),
          step(byte_stride(layout, layout.rank - 2)),
          imaginary_step(byte_stride(layout, layout.rank - 1)),
          is_real(layout.sizes[layout.rank - 1] == 1) {}
  };

 public:
  Fourier(const Request& request, Index length)
      : out_(request.operands[0]), x_(request.operands[1]), length_(length), is_inverse_(request.ints[0]) {
    const Layout &out = request.operands[0], &x = request.operands[1];
    for (int dim = x.rank - 3; dim >= 0; --dim) lines_.add(x.sizes[dim], {byte_stride(out, dim), byte_stride(x, dim)});
    lines_.join();
    scale_ = std::pow(double(length), -0.5 * request.ints[1]);
    for (Index at = 0; at < length; ++at) {
      const double angle = -2 * std::numbers::pi * at / length;
      const bool is_on_an_axis = 4 * at % length == 0;
      const auto exact = [&](double part) { return T(is_on_an_axis ? std::round(part) : part); };
      roots_.push_back({exact(std::cos(angle)), exact(std::sin(angle))});
    }
    Index rest = length;
    for (; rest % 4 == 0; rest /= 4) radices_.push_back(4);
    for (Index prime = 2; rest > 1; ++prime) {
      for (; rest % prime == 0; rest /= prime) radices_.push_back(prime);
    }
    for (const Index radix : radices_) work += radix * length * round_up(lines_.count, kWidth);
    team_ = Team(request, lines_.count > kWidth && work >= 4 * kWorkForThreads);
    scratch_bytes = team_.parts * 2 * length * sizeof(Element);
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    team_.share(ceil_div(lines_.count, kWidth), [&](int part, Index begin, Index end) {
      Element* const space = reinterpret_cast<Element*>(scratch) + part * 2 * length_;
      for (Index first = begin * kWidth; first < end * kWidth; first += kWidth) {
        char *outs[kWidth], *ins[kWidth];
        Index count = 0;
        lines_.runs(first, std::min(first + kWidth, lines_.count), [&](const auto& offsets, Index length) {
          const auto steps = lines_.axes[0].strides;
          for (Index at = 0; at < length; ++at, ++count) {
            outs[count] = data[0] + offsets[0] + at * steps[0], ins[count] = data[1] + offsets[1] + at * steps[1];
          }
        });
        fetch(space, ins, count);
        put(outs, count, transform(space, space + length_));
      }
    });
    return true;
  }

 private:
  // An inverse transform is a forward one that reads its input backwards.
  Index place_of(Index index) const { return is_inverse_ && index ? length_ - index : index; }

  void fetch(Element* to, char* const* lines, Index count) const {
    std::fill_n(to, length_, Element{});
    const Side x = x_;
    const Index given = out_.is_real ? length_ / 2 + 1 : length_;
    for (Index lane = 0; lane < count; ++lane) {
      const char* from = lines[lane];
      for (Index at = 0; at < given; ++at, from += x.step) {
        T* const element = reinterpret_cast<T*>(to + place_of(at)) + lane;
        element[0] = read<T>(from);
        if (!x.is_real) element[kWidth] = read<T>(from + x.imaginary_step);
      }
    }
    if (!out_.is_real) return;
    // The other half of a real line's spectrum mirrors the first, so what is its own mirror image is real.
    to[0].imaginary = Vec<T>{};
    if (length_ % 2 == 0) to[length_ / 2].imaginary = Vec<T>{};
    for (Index at = given; at < length_; ++at) {
      const Element mirrored = to[place_of(length_ - at)];
      to[place_of(at)] = {mirrored.real, -mirrored.imaginary};
    }
  }

  void put(char* const* lines, Index count, Element* results) const {
    if (x_.is_real) results[0].imaginary = Vec<T>{};
    if (x_.is_real && length_ % 2 == 0) results[length_ / 2].imaginary = Vec<T>{};
    const Side out = out_;
    const T scale = scale_;
    for (Index lane = 0; lane < count; ++lane) {
      char* to = lines[lane];
      for (Index at = 0; at < out.length; ++at, to += out.step) {
        const T* const element = reinterpret_cast<const T*>(results + at) + lane;
        write(to, element[0] * scale);
        if (!out.is_real) write(to + out.imaginary_step, element[kWidth] * scale);
      }
    }
  }

  // Returns which of the two has the result.
  Element* transform(Element* from, Element* to) const {
    Index done = 1;
    for (const Index radix : radices_) {
      pass(from, to, radix, done);
      std::swap(from, to);
      done *= radix;
    }
    return from;
  }

  // `done` is the product of the radices so far. As many transforms of the remaining length are interleaved.
  void pass(const Element* from, Element* to, Index radix, Index done) const {
    const Index gap = length_ / radix;
    for (Index first = 0; first < gap; first += done, to += radix * done) {
      const Complex<T>* const roots = roots_.data();
      const Element* const in = from + first;
      if (radix == 4) {
        const Complex<T> once = roots[first], twice = roots[2 * first], thrice = roots[3 * first];
        for (Index at = 0; at < done; ++at) {
          const Element a = in[at], b = in[at + gap], c = in[at + 2 * gap], d = in[at + 3 * gap];
          const Element even = a + c, odd = b + d, level = a - c, turned = (b - d).times_minus_i();
          to[at] = even + odd;
          to[at + done] = (level + turned) * once;
          to[at + 2 * done] = (even - odd) * twice;
          to[at + 3 * done] = (level - turned) * thrice;
        }
      } else if (radix == 2) {
        for (Index at = 0; at < done; ++at) {
          const Element a = in[at], b = in[at + gap];
          to[at] = a + b, to[at + done] = (a - b) * roots[first];
        }
      } else {
        for (Index at = 0; at < done; ++at) odd_butterfly(in + at, to + at, radix, done, first);
      }
    }
  }

  // The outputs k and radix - k differ only in the sign of their sines, and so do such inputs.
  FASTEXEC_INLINE void odd_butterfly(const Element* in, Element* to, Index radix, Index done, Index first) const {
    const Index gap = length_ / radix;
    Element total = in[0];
    for (Index j = 1; j < radix; ++j) total = total + in[j * gap];
    to[0] = total;
    for (Index k = 1; 2 * k < radix; ++k) {
      Element cosines = in[0], sines{};
      for (Index j = 1, turn = k; 2 * j < radix; ++j, turn += turn + k < radix ? k : k - radix) {
        const Element a = in[j * gap], b = in[(radix - j) * gap], sum = a + b, difference = a - b;
        const Vec<T> cosine = splat(roots_[turn * gap].real), sine = splat(roots_[turn * gap].imaginary);
        cosines = {multiply_add(sum.real, cosine, cosines.real),
                   multiply_add(sum.imaginary, cosine, cosines.imaginary)};
        sines = {multiply_add(difference.real, sine, sines.real),
                 multiply_add(difference.imaginary, sine, sines.imaginary)};
      }
      to[k * done] = (cosines - sines.times_minus_i()) * roots_[k * first];
      to[(radix - k) * done] = (cosines + sines.times_minus_i()) * roots_[(radix - k) * first];
    }
  }

  Side out_, x_;
  Index length_;
  bool is_inverse_;
  T scale_;
  Nest<2> lines_;
  std::vector<Complex<T>> roots_;  // of unity, clockwise
  std::vector<Index> radices_;
  Team team_;
};

constexpr Index kLongestLine = 1 << 16;  // as in passes/rules/fourier.py

std::unique_ptr<Kernel> prepare_fourier(const Request& request) {
  if (request.operand_count != 2 || request.int_count != 2) return nullptr;
  const Layout &out = request.operands[0], &x = request.operands[1];
  const int line = x.rank - 2;
  if (line < 0 || out.rank != x.rank || out.dtype != x.dtype || !x.numel() || !out.numel()) return nullptr;
  const Index out_parts = out.sizes[line + 1], parts = x.sizes[line + 1];
  if (!std::equal(x.sizes, x.sizes + line, out.sizes) || std::max(out_parts, parts) != 2) return nullptr;
  const Index length = out_parts == 1 ? out.sizes[line] : x.sizes[line], half = length / 2 + 1;
  const bool fits =
      out_parts == 1 ? x.sizes[line] >= half : out.sizes[line] == length || (parts == 1 && out.sizes[line] == half);
  if (!fits || length > kLongestLine) return nullptr;
  if (x.dtype == DType::kFloat32) return std::make_unique<Fourier<float>>(request, length);
  return x.dtype == DType::kFloat64 ? std::make_unique<Fourier<double>>(request, length) : nullptr;
}

const Registration fourier("fourier", prepare_fourier);

}  // namespace
}  // namespace fastexec
