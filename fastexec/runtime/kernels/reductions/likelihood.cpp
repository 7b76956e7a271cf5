// The negative log likelihood of classes, and its gradient. Scores are a matrix with a row for each target, and the
// last operand, if it is there, has the classes' weights. The ints are the reduction and the target that is ignored.

#include "arch/vector.h"
#include "common/nest.h"

namespace fastexec {
namespace {

enum Reduction { kNone, kMean, kSum };

template <typename T>
struct Likelihood : Kernel {
  // Going backward, kLoss is the incoming gradient and kScores the outgoing one.
  enum Role { kLoss, kTotalWeight, kScores, kTargets, kWeights, kRoles };
  int places[kRoles];
  Index steps[kRoles], class_step, rows, classes, reduction, ignored;
  bool is_backward, is_weighted;

  bool prepare(const Request& request) {
    is_weighted = request.operand_count == kRoles;
    const int forward[] = {0, 1, 2, 3, 4}, backward[] = {1, 2, 0, 3, 4};
    std::copy_n(is_backward ? backward : forward, kRoles, places);
    const Layout& scores = request.operands[places[kScores]];
    if (scores.rank != 2) return false;
    rows = scores.sizes[0], classes = scores.sizes[1], class_step = scores.strides[1];
    reduction = request.ints[0], ignored = request.ints[1];
    const Index lengths[] = {reduction == kNone ? rows : 1, 1, rows, rows, classes};
    for (int role = 0; role < request.operand_count; ++role) {
      const Layout& layout = request.operands[places[role]];
      if (layout.dtype != (role == kTargets ? DType::kInt64 : scores.dtype)) return false;
      if (layout.rank != 1 + (role == kScores) || layout.sizes[0] != lengths[role]) return false;
      steps[role] = lengths[role] == 1 ? 0 : layout.strides[0];
    }
    work = is_backward ? rows * classes : 4 * rows;
    return !is_backward || ((class_step == 1 || classes == 1) && (steps[kScores] == classes || rows == 1));
  }

  bool run(char* const* data, char*) const noexcept override {
    const auto at = [&](Role role, Index row) { return reinterpret_cast<T*>(data[places[role]]) + row * steps[role]; };
    const Wide<T> divisor = is_backward && reduction == kMean ? read_wide(at(kTotalWeight, 0)) : 1;
    double total = 0, total_weight = 0;
    if (is_backward) std::memset(data[0], 0, rows * classes * sizeof(T));
    for (Index row = 0; row < rows; ++row) {
      const Index target = read<Index>(data[kTargets] + row * steps[kTargets] * sizeof(Index));
      Wide<T> loss = 0;
      if (target != ignored) {
        if (target < 0 || target >= classes) return false;
        const Wide<T> weight = is_weighted ? read_wide(at(kWeights, target)) : 1;
        T* score = at(kScores, row) + target * class_step;
        if (is_backward) {
          write_narrow(score, -(read_wide(at(kLoss, row)) / divisor) * weight);
        } else {
          total += loss = -read_wide(score) * weight;
          total_weight += weight;
        }
      }
      if (!is_backward && reduction == kNone) write_narrow(at(kLoss, row), loss);
    }
    if (is_backward) return true;
    write_narrow(at(kTotalWeight, 0), reduction == kNone ? 0 : total_weight);
    if (reduction != kNone) write_narrow(at(kLoss, 0), reduction == kMean ? total / total_weight : total);
    return true;
  }
};

template <bool kIsBackward>
std::unique_ptr<Kernel> prepare(const Request& request) {
  if (request.operand_count < 4 || request.operand_count > 5 || request.int_count != 2) return nullptr;
  return for_floating(request.operands[0].dtype, [&]<typename T>(T) -> std::unique_ptr<Kernel> {
    auto kernel = std::make_unique<Likelihood<T>>();
    kernel->is_backward = kIsBackward;
    return kernel->prepare(request) ? std::move(kernel) : nullptr;
  });
}

// Fails unless every element of its one operand lies between its two floats. ATen then raises the error.
template <typename T>
struct Bounds : Kernel {
  Nest<1> nest;
  Wide<T> low, high;

  bool run(char* const* data, char*) const noexcept override {
    bool is_inside = true;
    nest.runs(0, nest.count, [&](const auto& start, Index length) {
      for (const char* from = data[0] + start[0]; length; --length, from += nest.axes[0].strides[0]) {
        const Wide<T> value = read_wide(reinterpret_cast<const T*>(from));
        is_inside &= (value >= low) & (value <= high);
      }
    });
    return is_inside;
  }
};

std::unique_ptr<Kernel> prepare_bounds(const Request& request) {
  if (request.operand_count != 1 || request.float_count != 2) return nullptr;
  const Layout& x = request.operands[0];
  const auto make = [&]<typename T>(T) -> std::unique_ptr<Kernel> {
    auto kernel = std::make_unique<Bounds<T>>();
    for (int dim = x.rank - 1; dim >= 0; --dim) kernel->nest.add(x.sizes[dim], {byte_stride(x, dim)});
    kernel->nest.join();
    kernel->low = request.floats[0], kernel->high = request.floats[1], kernel->work = kernel->nest.count;
    return kernel;
  };
  if (x.dtype == DType::kBool) return make(uint8_t{});
  return x.dtype == DType::kInt32 ? make(int32_t{}) : for_floating(x.dtype, make);
}

const Registration kKernels[] = {
    {"nll_loss", prepare<false>},
    {"nll_loss_backward", prepare<true>},
    {"expect_between", prepare_bounds},
};

}  // namespace
}  // namespace fastexec
