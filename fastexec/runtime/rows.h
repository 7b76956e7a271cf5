// The iterator of `for row in tensor` in a rolled loop.
//
// torch's own makes a view of every row before the first trip, which takes longer than small trips do, and as much
// memory as there are rows. This one makes each when it is asked, and a Repeat moves one view along.

#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/autograd/variable.h>

#include "dispatch_keys.h"

namespace fastexec {

// Whether a view would be right at another offset. Some remember the call that made them, with its index.
inline bool can_move(const at::Tensor& view) {
  if (!is_plain_on_cpu(view.unsafeGetTensorImpl())) return false;
  const auto* history = torch::autograd::impl::get_view_autograd_meta(view);
  return !history || !history->has_bw_view() || !history->get_backward_view().has_view_fn();
}

// All of its methods need the GIL.
class Rows {
 public:
  // `first` is the first row as `unbind` gives it, and `step` the distance of the others, in elements.
  Rows(at::Tensor first, int64_t count, int64_t step) : first_(std::move(first)), count_(count), step_(step) {
    if (const auto* history = torch::autograd::impl::get_view_autograd_meta(first_)) {
      origin_ = history->get_creation_meta(), version_ = history->get_attr_version();
    }
  }

  const at::Tensor& first() const { return first_; }

  // The storage offset of the next row, which then counts as taken.
  std::optional<int64_t> advance() {
    return taken_ < count_ ? std::optional(first_.storage_offset() + taken_++ * step_) : std::nullopt;
  }

  // The view that `unbind` would have made at the start, whatever has happened to the tensor or to torch's modes since.
  at::Tensor row_at(int64_t offset) const {
    const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set, c10::default_excluded_set);
    const c10::AutoGradMode no_history(false);
    at::Tensor row = first_.as_strided(first_.sizes(), first_.strides(), offset);
    if (auto* history = torch::autograd::impl::get_view_autograd_meta(row)) {
      history->set_creation_meta(origin_);
      history->set_attr_version(version_);
    }
    return row;
  }

 private:
  at::Tensor first_;
  int64_t count_, step_, taken_ = 0;
  torch::autograd::CreationMeta origin_ = torch::autograd::CreationMeta::DEFAULT;
  uint32_t version_ = 0;
};

inline void define_rows(py::module& module) {
  module.def("can_move", can_move);
  py::class_<Rows>(module, "Rows", py::module_local())
      .def(py::init<at::Tensor, int64_t, int64_t>())
      .def("__iter__", [](const py::object& self) { return self; })
      .def("__next__", [](Rows& self) {
        if (const std::optional<int64_t> offset = self.advance()) return self.row_at(*offset);
        throw py::stop_iteration();
      });
}

}  // namespace fastexec
