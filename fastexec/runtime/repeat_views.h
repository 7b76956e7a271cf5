// `x[i]`, `x[i : j]` and `for row in x` inside a Repeat.
//
// torch takes longer to make a view than a small trip takes. So a view that Python has never seen, and that nothing
// holds any more, is moved to the next place in its tensor.

#pragma once

#include <ATen/ops/select.h>
#include <ATen/ops/slice.h>

#include "repeat_values.h"
#include "rows.h"

namespace fastexec::repeat {

// The views that one operation takes.
class MovingViews {
 public:
  // Returns null for what is left to Python: other indices, those out of range, and tensors that need a gradient.
  // No other thread may run between two calls, since it could give the tensor other memory or sizes.
  const Value* take(const Value& tensor, const Value& key) {
    const at::Tensor* whole = tensor.kind() == Value::kObject ? tensor.tensor() : nullptr;
    if (!whole || !has_plain_rows(*whole)) return nullptr;
    const std::optional<Part> rows = part_of(key, whole->size(0));
    if (!rows) return nullptr;
    if (!whole->is_same(whole_) || rows->count != count_) whole_ = *whole, count_ = rows->count, views_.clear();
    if (const Value* view = moved_to(whole->storage_offset() + rows->first * whole->stride(0))) return view;
    at::Tensor view = count_ == kSingleRow ? at::select(*whole, 0, rows->first)
                                           : at::slice(*whole, 0, rows->first, rows->first + count_);
    return kept(std::move(view));
  }

  // Returns null after the last row.
  const Value* take_next(Rows& rows) {
    const std::optional<Index> offset = rows.advance();
    if (!offset) return nullptr;
    if (!rows.first().is_same(whole_)) whole_ = rows.first(), views_.clear();
    const Value* view = moved_to(*offset);
    return view ? view : kept(rows.row_at(*offset));
  }

 private:
  // A view may be in a variable, in its old value and on the stack while the next is taken.
  static constexpr size_t kMostViews = 4;
  static constexpr Index kSingleRow = -1;  // as a count: the view has one dimension less

  struct Part {
    Index first, count;
  };

  static bool has_plain_rows(const at::Tensor& tensor) {
    return is_plain_on_cpu(tensor.unsafeGetTensorImpl()) && tensor.dim() > 0 && !tensor.requires_grad() &&
           !tensor._fw_grad(/*level=*/0).defined();
  }

  static std::optional<Part> part_of(const Value& key, Index size) {
    if (key.kind() == Value::kInt) {
      const Index first = key.bits() < 0 ? key.bits() + size : key.bits();
      return first >= 0 && first < size ? std::optional(Part{first, kSingleRow}) : std::nullopt;
    }
    if (const PySliceObject* slice = plain_slice(key); !slice || slice->step != Py_None) return std::nullopt;
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(key.object(), &start, &stop, &step) < 0) throw py::error_already_set();
    const Index count = PySlice_AdjustIndices(size, &start, &stop, step);
    return count > 0 ? std::optional(Part{start, count}) : std::nullopt;
  }

  // Returns null if all views are in use.
  const Value* moved_to(Index offset) {
    for (const Value& view : views_) {
      if (!view.made()->is_unused() || !can_move(view.made()->tensor)) continue;
      view.made()->tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
      return &view;
    }
    return nullptr;
  }

  const Value* kept(at::Tensor view) {
    if (views_.size() == kMostViews) views_.erase(views_.begin());
    return &views_.emplace_back(std::move(view));
  }

  at::Tensor whole_;
  Index count_ = 0;
  std::vector<Value> views_;
};

}  // namespace fastexec::repeat
