// The kernel "max_pool_backward". Its operands are the gradient of the input, that of the output, and the positions of
// the largest elements, all in four dimensions. Each plane of the first has its pixels at one stride. The gradients are
// added in the order of the outputs, as in ATen. A position outside the plane leaves the call to ATen.

#include <atomic>

#include "arch/vector.h"
#include "common/nest.h"

namespace fastexec::pooling {
namespace {

template <typename T>
class MaxBackward final : public Kernel {
 public:
  MaxBackward(const Request& request, Index pixel_step) : pixel_step_(pixel_step) {
    const Layout &out = request.operands[0], &gradient = request.operands[1], &positions = request.operands[2];
    pixels_ = out.sizes[2] * out.sizes[3];
    // A *block* is a part of the result that is adjacent in memory: a plane, or with channels last, an entry.
    const int outer = pixel_step == 1 ? 2 : 1;
    block_ = pixels_ * pixel_step;
    for (int dim = outer - 1; dim >= 0; --dim) {
      blocks_.add(out.sizes[dim], {out.strides[dim], gradient.strides[dim], positions.strides[dim]});
    }
    for (const int dim : {1, 3, 2}) {
      if (dim >= outer) outputs_.add(gradient.sizes[dim], {dim == 1, gradient.strides[dim], positions.strides[dim]});
    }
    blocks_.join(), outputs_.join();
    work = out.numel() + 4 * gradient.numel();
    team_ = Team(request, work >= 4 * kWorkForThreads);
  }

  bool run(char* const* data, char*) const noexcept override {
    std::atomic<bool> is_valid = true;
    team_.share(blocks_.count, [&](int, Index begin, Index end) {
      blocks_.runs(begin, end, [&](Nest<3>::Offsets at, Index length) {
        for (; length > 0; --length) {
          if (!run_block(reinterpret_cast<T*>(data[0]) + at[0], reinterpret_cast<const T*>(data[1]) + at[1],
                         reinterpret_cast<const int64_t*>(data[2]) + at[2])) {
            is_valid = false;
          }
          for (int k = 0; k < 3; ++k) at[k] += blocks_.axes[0].strides[k];
        }
      });
    });
    return is_valid;
  }

 private:
  bool run_block(T* block, const T* gradients, const int64_t* positions) const {
    std::memset(block, 0, block_ * sizeof(T));
    bool is_valid = true;
    const Index pixel_step = pixel_step_;
    const uint64_t pixels = pixels_;
    outputs_.runs(0, outputs_.count, [&, steps = outputs_.axes[0].strides](Nest<3>::Offsets at, Index length) {
      for (; length > 0; --length, at[0] += steps[0], at[1] += steps[1], at[2] += steps[2]) {
        const uint64_t position = read<int64_t>(positions + at[2]);
        if (position >= pixels) return void(is_valid = false);
        T* const to = block + at[0] + position * pixel_step;
        write(to, read<T>(to) + read<T>(gradients + at[1]));
      }
    });
    return is_valid;
  }

  Nest<3> blocks_, outputs_;  // with strides in elements
  Index pixel_step_, pixels_, block_;
  Team team_;
};

std::unique_ptr<Kernel> prepare(const Request& request) {
  if (request.operand_count != 3) return nullptr;
  const Layout &out = request.operands[0], &gradient = request.operands[1], &positions = request.operands[2];
  if (out.rank != 4 || gradient.rank != 4 || !same_sizes(gradient, positions) || !out.numel() || !gradient.numel()) {
    return nullptr;
  }
  if (!std::equal(out.sizes, out.sizes + 2, gradient.sizes)) return nullptr;
  if (gradient.dtype != out.dtype || positions.dtype != DType::kInt64) return nullptr;
  const auto has_stride = [&](int dim, Index stride) { return out.sizes[dim] == 1 || out.strides[dim] == stride; };
  const auto has_pixel_step = [&](Index step) { return has_stride(3, step) && has_stride(2, step * out.sizes[3]); };
  const Index pixel_step = has_pixel_step(1) ? 1 : has_pixel_step(out.sizes[1]) && has_stride(1, 1) ? out.sizes[1] : 0;
  if (pixel_step && out.dtype == DType::kFloat32) return std::make_unique<MaxBackward<float>>(request, pixel_step);
  if (pixel_step && out.dtype == DType::kFloat64) return std::make_unique<MaxBackward<double>>(request, pixel_step);
  return nullptr;
}

const Registration max_pool_backward("max_pool_backward", prepare);

}  // namespace
}  // namespace fastexec::pooling
