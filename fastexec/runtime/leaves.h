// What only C++ can see of a leaf tensor: the hooks on the node that accumulates its gradient.

#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "tensor.h"

namespace fastexec {

// The node lives only while something holds it, as DistributedDataParallel does.
inline PyObject* have_node_hooks(PyObject*, PyObject* const* tensors, Py_ssize_t count) {
  for (Py_ssize_t at = 0; at < count; ++at) {
    if (!is_plain_tensor(tensors[at])) Py_RETURN_TRUE;
    const auto node = torch::autograd::impl::try_get_grad_accumulator(THPVariable_Unpack(tensors[at]));
    if (node && !(node->pre_hooks().empty() && node->post_hooks().empty())) Py_RETURN_TRUE;
  }
  Py_RETURN_FALSE;
}

inline PyMethodDef leaf_functions[] = {
    {"have_node_hooks", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(have_node_hooks)), METH_FASTCALL,
     nullptr},
    {},
};

}  // namespace fastexec
