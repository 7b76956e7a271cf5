#include "state.h"
// Python.h must come first.
#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

// From libtorch_cpu, whose headers for them take many seconds to compile.
namespace at {
TORCH_API int get_num_threads();
namespace autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API bool is_autocast_cache_enabled();
}  // namespace autocast
}  // namespace at

namespace fastexec {
namespace {

constexpr c10::DeviceType kAutocastDevices[] = {
    c10::kCPU, c10::kCUDA, c10::kMTIA, c10::kMAIA,        c10::kXPU,
    c10::kIPU, c10::kHPU,  c10::kXLA,  c10::kPrivateUse1, c10::kMPS,
};

// This setting lies on the heap, and means nothing to a torch without an accelerator. torch 2.9 names it by strings.
template <class Precision, class Backend, class Operation>
bool allows_tf32(const at::Context& context, Precision (at::Context::*get)(Backend, Operation) const) {
  if constexpr (std::is_enum_v<Precision>) {
    return (context.*get)(Backend::CUDA, Operation::MATMUL) == Precision::TF32;
  } else {
    return (context.*get)("cuda", "matmul") == "tf32";
  }
}

// The others lie in the Context itself, so while its bytes stay they do too.
struct {
  unsigned char bytes[sizeof(at::Context)];
  uint64_t number;
} last_settings;

[[gnu::noinline]] bool renumber(const at::Context& context, PyObject* number_settings) {
  unsigned char before[sizeof(at::Context)];
  do {  // another thread may change one while Python reads them
    std::memcpy(before, static_cast<const void*>(&context), sizeof(before));
    PyObject* number = PyObject_CallNoArgs(number_settings);
    if (!number) return false;
    std::memcpy(last_settings.bytes, before, sizeof(before));
    last_settings.number = PyLong_AsUnsignedLongLongMask(number);
    Py_DECREF(number);
  } while (std::memcmp(before, &context, sizeof(before)));
  return true;
}

}  // namespace

bool State::read(PyObject* number_settings, bool has_accelerator) {
  static const at::Context& context = at::globalContext();
  if (std::memcmp(last_settings.bytes, &context, sizeof(context)) && !renumber(context, number_settings)) return false;
  settings = last_settings.number;
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  included_keys = keys.included_.raw_repr();
  excluded_keys = keys.excluded_.raw_repr();
  const auto& autograd = c10::AutogradState::get_tls_state();
  uint64_t word = at::get_num_threads();
  word = word << 8 | static_cast<uint8_t>(c10::get_default_dtype_as_scalartype());
  word = word << 2 | at::impl::PythonTorchFunctionTLS::get_disabled_state();
  word = word << 1 | autograd.get_grad_mode();
  word = word << 1 | autograd.get_inference_mode();
  word = word << 1 | at::autocast::is_autocast_cache_enabled();
  modes = word << 1 | (has_accelerator && allows_tf32(context, &at::Context::float32Precision));
  word = 0;
  // A function may switch autocast on by itself, but a torch without an accelerator is asked only for the first two.
  const uint64_t all_off = c10::default_excluded_set.raw_repr();
  const bool asks_all = has_accelerator || (excluded_keys & all_off) != all_off;
  for (const auto device : c10::ArrayRef(kAutocastDevices, asks_all ? std::size(kAutocastDevices) : 2)) {
    word = word << 6 | static_cast<uint8_t>(at::autocast::get_autocast_dtype(device));
  }
  autocast_dtypes = word;
  return true;
}

bool State::is_intercepted() const {
  const auto added = c10::DispatchKeySet(c10::DispatchKeySet::RAW, included_keys) - c10::default_included_set;
  return !added.empty() || at::impl::torch_function_mode_enabled();
}

}  // namespace fastexec
