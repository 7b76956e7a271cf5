// A stand-in for an accelerator: two devices of torch's type PrivateUse1, with the host's memory and the CPU's kernels.
//
// It behaves as a GPU where that shows faults. Its addresses crash whoever reads them, it refuses operands on different
// devices, each device has a generator and streams, and it counts its kernels and the host's waits.
//
// When it is idle its kernels only allocate their results, so that the time of a step is the host's own.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Generator.h>
#include <torch/library.h>

#include <unordered_map>

constexpr int kDevices = 2, kStreams = 8;

// stand_in.py has the same fields.
struct State {
  int64_t is_idle, waits, launches[kStreams], bytes_in_use;
};
extern "C" {
State stand_in_state;
}

namespace {

constexpr c10::DeviceType kType = c10::kPrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
State& state = stand_in_state;
thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices];
thread_local bool is_in_kernel = false;

// Turns the host's address into the device's, and back. The device's is not a valid one.
void* flipped(const void* data) { return data ? reinterpret_cast<void*>(uintptr_t(data) ^ 1ull << 54) : nullptr; }

c10::Device with_index(c10::Device device) { return device.has_index() ? device : c10::Device(kType, current_device); }

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<int64_t*>(std::malloc(bytes + 16));
    state.bytes_in_use += * block = bytes;
    const auto free = [](void* block) {
      state.bytes_in_use -= *static_cast<int64_t*>(block);
      std::free(block);
    };
    return {flipped(block + 2), block, free, {kType, current_device}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(flipped(to), flipped(from), bytes);
  }
} allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), id);
  }
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = with_index(device).index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, with_index(device).index())};
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[with_index(device).index()]);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static int made = 0;
    return stream(device, 1 + made++ % (kStreams - 1));
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  // Every kernel has ended when its launch returns, so events have nothing to do.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { ++state.waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++state.waits; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

struct Generator final : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex index) : GeneratorImpl(with_index({kType, index}), kKeys) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed + 1 + device().index()); }
  uint64_t current_seed() const override { return inner.current_seed() - 1 - device().index(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t offset) override { inner.set_offset(offset); }
  uint64_t get_offset() const override { return inner.get_offset(); }
  void set_state(const c10::TensorImpl& saved) override { inner.unsafeGetGeneratorImpl()->set_state(saved); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner.getIntrusivePtr()->get_state(); }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->inner = inner.clone();
    return copy;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    static const auto* const defaults = new at::Generator[kDevices]{getNewGenerator(0), getNewGenerator(1)};
    return defaults[with_index({kType, index}).index()];
  }
};

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  c10::TensorImpl* tensor = self.unsafeGetTensorImpl();
  if (self.sizes() != sizes) tensor->set_sizes_contiguous(sizes);
  if (format) tensor->empty_tensor_restride(*format);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, self.strides(), self.itemsize(), self.storage_offset());
  if (const c10::Storage& storage = self.storage(); bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(self.device());
    c10::DataPtr data = allocator.allocate(bytes);
    allocator.copy_data(data.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
  return self;
}

at::Tensor& set_window(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides) {
  c10::TensorImpl* tensor = self.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  strides.empty() ? tensor->set_sizes_contiguous(sizes) : tensor->set_sizes_and_strides(sizes, strides);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage) {
  return set_window(self, storage, 0, {int64_t(storage.nbytes() / self.itemsize())}, {});
}

// The same memory, as a tensor of the CPU.
at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  c10::Storage storage({}, tensor.storage().nbytes(), c10::DataPtr(flipped(tensor.storage().data()), c10::kCPU));
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  if (!is_in_kernel) {
    state.waits += from.is_cpu() || to.is_cpu();  // a GPU waits for both directions
    ++state.launches[current_streams[(to.is_cpu() ? from : to).device().index()]];
  }
  if (!state.is_idle) on_host(to).copy_(on_host(from));
  if (state.is_idle && to.is_cpu()) on_host(to).zero_();
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, resize(to, from.sizes(), std::nullopt), false);
}

// An idle device has computed nothing, so it repeats the values that were read since it was last told to forget them.
std::vector<c10::Scalar> values_read;
size_t next_value = 0;

c10::Scalar item(const at::Tensor& self) {
  ++state.waits;
  if (state.is_idle) return values_read.at(next_value++ % values_read.size());
  return values_read.emplace_back(on_host(self).item());
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  for (const c10::IValue& each : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>()) {
    for_each_tensor(each, visit);
  }
}

// What a kernel has returned for arguments of some layouts: a meta tensor for each new tensor.
std::unordered_map<uint64_t, torch::jit::Stack> known_results;

uint64_t key_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  uint64_t key = reinterpret_cast<uintptr_t>(&op.schema());
  const auto mix = [&](uint64_t number) { key = (key ^ number) * 0x9E3779B97F4A7C15u + (key >> 32); };
  for (const c10::IValue& each : arguments) {
    if (each.isInt() || each.isBool()) mix(each.isInt() ? each.toInt() : each.toBool());
    for (const c10::IValue& item : each.isIntList() ? each.toListRef() : c10::ArrayRef<c10::IValue>())
      mix(item.toInt());
    for_each_tensor(each, [&](const at::Tensor& tensor) {
      mix(int(tensor.scalar_type()));
      for (int dim = 0; dim < tensor.dim(); ++dim) mix(tensor.sizes()[dim] ^ tensor.strides()[dim] << 32);
    });
  }
  return key;
}

// Uninitialised tensors like those in `value`, on the meta device or on ours.
c10::IValue laid_out_like(const c10::IValue& value, c10::Device device) {
  if (value.isTensorList()) {
    c10::List<at::Tensor> made;
    for (const c10::IValue& each : value.toListRef()) made.push_back(laid_out_like(each, device).toTensor());
    return made;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const at::Tensor& like = value.toTensor();
  if (device.is_meta())
    return at::Tensor(at::detail::empty_strided_meta(like.sizes(), like.strides(), like.scalar_type()));
  return empty_strided(like.sizes(), like.strides(), like.scalar_type(), {}, device, {});
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Returns what the last real run of the kernel did, but with nothing in it.
void pretend(const c10::FunctionSchema& schema, const torch::jit::Stack& known, c10::Device device,
             torch::jit::Stack& stack) {
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  c10::SmallVector<c10::IValue, 4> results;
  size_t written = 0;  // results that are arguments come in the order of those
  for (size_t at = 0; at < known.size(); ++at) {
    if (!is_written(schema.returns()[at])) {
      results.push_back(laid_out_like(known[at], device));
      continue;
    }
    while (!is_written(schema.arguments()[written])) ++written;
    const at::Tensor& target = results.emplace_back(arguments[written++]).toTensor();
    if (target.sizes() != known[at].toTensor().sizes()) resize(target, known[at].toTensor().sizes(), std::nullopt);
  }
  torch::jit::drop(stack, arguments.size());
  for (c10::IValue& each : results) stack.push_back(std::move(each));
}

// Runs the CPU's kernel. Its random numbers are those of the device's generator.
void compute(const c10::OperatorHandle& op, c10::Device device, torch::jit::Stack& stack) {
  struct Scope {
    std::optional<at::Generator> ours;
    at::Generator hosts = at::detail::getDefaultCPUGenerator();

    void swap() {
      if (!ours) return;
      const at::Tensor saved = hosts.get_state();
      hosts.set_state(ours->get_state());
      ours->set_state(saved);
    }
    ~Scope() { swap(), is_in_kernel = false; }
  } scope;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) scope.ours = Hooks().getDefaultGenerator(device.index());
  for (size_t at = stack.size() - op.schema().arguments().size(); at < stack.size(); ++at) {
    if (stack[at].isGenerator()) scope.ours = std::exchange(stack[at], {}).toGenerator();
  }
  scope.swap(), is_in_kernel = true;
  const c10::DeviceGuard guard(device);
  at::native::cpu_fallback(op, &stack);
}

c10::Device common_device(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> common;
  for (const c10::IValue& each : arguments) {
    if (each.isDevice() && !common) common = with_index(each.toDevice());
    for_each_tensor(each, [&](const at::Tensor& tensor) {
      const bool is_index = each.isList() && !each.isTensorList();
      if (tensor.is_cpu() && (tensor.dim() == 0 || is_index)) return;
      TORCH_CHECK(!common || *common == tensor.device(), op.schema().name(), " expects all tensors on one device");
      common = tensor.device();
    });
  }
  return common.value_or(with_index(kType));
}

void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.returns().empty() && schema.returns()[0].alias_info() && !is_written(schema.returns()[0])) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // a view reads no memory
  }
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const c10::Device device = common_device(op, arguments);
  ++state.launches[current_streams[device.index()]];
  const uint64_t key = key_of(op, arguments);
  if (state.is_idle) {
    const auto known = known_results.find(key);
    TORCH_CHECK(known != known_results.end(), schema.name(), " has not run with these layouts before");
    return pretend(schema, known->second, device, *stack);
  }
  compute(op, device, *stack);
  torch::jit::Stack& known = known_results[key] = {};
  for (const c10::IValue& each : torch::jit::last(*stack, schema.returns().size())) {
    known.push_back(laid_out_like(each, c10::kMeta));
  }
}

// As on a GPU, one kernel serves the whole list, and itself advances the versions.
void launch_foreach_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::IValue written = torch::jit::last(*stack, op.schema().arguments().size())[0];
  launch(op, stack);
  for_each_tensor(written, [](const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
}

}  // namespace

extern "C" void stand_in_forget_values() { values_read.clear(), next_value = 0; }

extern "C" PyObject* stand_in_default_generator(int index) {
  return THPGenerator_Wrap(Hooks().getDefaultGenerator(index));
}

// `copy` applies these itself. torch would resolve them by a copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<launch>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_window);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  // torch's own kernels for these would ask for the backend's convolution, or hand the CPU's a result to resize.
  for (const char* name : {"convolution", "convolution_backward", "mse_loss", "smooth_l1_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<launch>());
  }
  for (const c10::OperatorName& each : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!each.name.starts_with("aten::_foreach_") || each.overload_name.ends_with("out")) continue;
    const std::string name = each.overload_name.empty() ? each.name : each.name + "." + each.overload_name;
    library.impl(name.c_str(), each.name.ends_with("_")
                                   ? torch::CppFunction::makeFromBoxedFunction<launch_foreach_in_place>()
                                   : torch::CppFunction::makeFromBoxedFunction<launch>());
  }
}
