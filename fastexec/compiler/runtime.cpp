// Calls linked regions. A Run allocates the results of one native function and calls it. An Entry makes the
// checks of checked.py, around a Run or around a Python function that calls several.

#include <ATen/core/TensorBase.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

// From libtorch_python and libtorch_cpu, whose headers for them take seconds to compile.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
namespace at {
int get_num_threads();
}

namespace {

using fastexec::impl_of;
using Addresses = c10::SmallVector<char*, 256>;

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kModes =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
constexpr const char* kRunCapsule = "fastexec.Run";
// Weights that are mapped from a checkpoint often lie at odd addresses. x86-64 loads from any, and REGION_FLAGS keep
// the compiler from choosing the instructions that do not.
#ifdef __x86_64__
constexpr bool kReadsAnyAddress = true;
#else
constexpr bool kReadsAnyAddress = false;
#endif

// The metadata of a tensor, read from a prototype on the meta device.
struct Layout {
  std::vector<int64_t> sizes, strides;
  int64_t offset;
  size_t bytes;  // of the prototype's storage
  caffe2::TypeMeta dtype;

  explicit Layout(const c10::TensorImpl* prototype)
      : sizes(prototype->sizes().vec()),
        strides(prototype->strides().vec()),
        offset(prototype->storage_offset()),
        bytes(prototype->storage().nbytes()),
        dtype(prototype->dtype()) {}

  bool describes(const c10::TensorImpl* tensor) const {
    // Any other key means another device or layout, a wrapper, or a neg, conj or zero bit.
    if (tensor->key_set() - kModes != kCpu || tensor->dtype() != dtype) return false;
    const auto actual_sizes = tensor->sizes(), actual_strides = tensor->strides();
    if (actual_sizes.size() != sizes.size()) return false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (actual_sizes[dim] != sizes[dim]) return false;
      if (actual_strides[dim] != strides[dim] && sizes[dim] != 1 && bytes != 0) return false;
    }
    return true;
  }

  PyObject* allocate() const {
    auto storage = c10::make_intrusive<c10::StorageImpl>(
        c10::StorageImpl::use_byte_size_t(), static_cast<int64_t>(bytes), c10::GetCPUAllocator(), /*resizable=*/true);
    auto tensor = c10::make_intrusive<c10::TensorImpl>(c10::Storage(std::move(storage)), kCpu, dtype);
    tensor->set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(strides), offset);
    return THPVariable_Wrap(at::TensorBase(std::move(tensor)));
  }
};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

char* address_of(PyObject* tensor) {
  return static_cast<char*>(const_cast<void*>(impl_of(tensor)->data()));
}

bool all_tensors(PyObject* const* objects, Py_ssize_t count) {
  if (std::all_of(objects, objects + count, fastexec::is_plain_tensor)) return true;
  PyErr_SetString(PyExc_TypeError, "expected plain tensors");
  return false;
}

bool read_layouts(PyObject* prototypes, std::vector<Layout>& layouts) {
  if (!all_tensors(PySequence_Fast_ITEMS(prototypes), PyList_GET_SIZE(prototypes))) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(prototypes); ++i) {
    layouts.emplace_back(impl_of(PyList_GET_ITEM(prototypes, i)));
  }
  return true;
}

PyObject* raise(const std::exception& error) {
  const auto* ours = dynamic_cast<const c10::Error*>(&error);
  PyErr_SetString(PyExc_RuntimeError, ours ? ours->what_without_backtrace() : error.what());
  return nullptr;
}

// One workspace for each thread serves all regions, since native code never calls another region.
char* thread_workspace(size_t bytes) {
  thread_local c10::DataPtr memory;
  thread_local size_t capacity = 0;
  if (capacity < bytes) {
    memory.clear();
    capacity = 0;
    memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    capacity = bytes;
  }
  return static_cast<char*>(memory.get());
}

struct Run {
  void (*function)(char* const* tensors, char* workspace);
  Py_ssize_t arguments;
  std::vector<Layout> results;
  size_t workspace;
  bool keep_workspace;
  bool release_gil;
  std::vector<char*> constants;
  Owned owner;  // keeps the library loaded and the constants alive

  // The function gets the addresses of the arguments, the constants and the results' storages, in that order.
  PyObject* call(Addresses& addresses, bool single) const {
    try {
      addresses.append(constants.begin(), constants.end());
      Owned returned(single ? add_result(0, addresses) : PyTuple_New(results.size()));
      if (!returned) return nullptr;
      for (size_t i = 0; !single && i < results.size(); ++i) {
        PyObject* result = add_result(i, addresses);
        if (!result) return nullptr;
        PyTuple_SET_ITEM(returned.get(), i, result);
      }
      if (workspace == 0 || keep_workspace) {
        execute(addresses, workspace ? thread_workspace(workspace) : nullptr);
      } else {
        execute(addresses, static_cast<char*>(c10::GetCPUAllocator()->allocate(workspace).get()));
      }
      return returned.release();
    } catch (const std::exception& error) {
      return raise(error);
    }
  }

 private:
  PyObject* add_result(size_t position, Addresses& addresses) const {
    PyObject* result = results[position].allocate();
    if (result) addresses.push_back(static_cast<char*>(impl_of(result)->unsafe_storage().mutable_data()));
    return result;
  }

  void execute(const Addresses& addresses, char* scratch) const {
    if (!release_gil) return function(addresses.data(), scratch);
    // Not a destructor: at shutdown, taking the GIL back ends a daemon thread by unwinding it.
    PyThreadState* state = PyEval_SaveThread();
    try {
      function(addresses.data(), scratch);
    } catch (const std::exception&) {
      PyEval_RestoreThread(state);
      throw;
    }
    PyEval_RestoreThread(state);
  }
};

const Run* run_in(PyObject* capsule) {
  return static_cast<const Run*>(PyCapsule_GetPointer(capsule, kRunCapsule));
}

// Linked Python code calls a run on tensors that its Entry, or an assertion, has checked.
PyObject* call_run(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  const Run* run = run_in(capsule);
  if (count != run->arguments) return PyErr_Format(PyExc_TypeError, "expected %zd tensors", run->arguments);
  if (!all_tensors(arguments, count)) return nullptr;
  Addresses addresses;
  try {
    for (Py_ssize_t i = 0; i < count; ++i) addresses.push_back(address_of(arguments[i]));
  } catch (const std::exception& error) {
    return raise(error);
  }
  return run->call(addresses, /*single=*/false);
}

PyMethodDef run_method = {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_run)), METH_FASTCALL};

PyObject* make_run(PyObject*, PyObject* args) {
  unsigned long long function;
  Py_ssize_t arguments, workspace;
  PyObject *constants, *results, *library;
  int keep_workspace, release_gil;
  if (!PyArg_ParseTuple(args, "OKnO!O!npp", &library, &function, &arguments, &PyTuple_Type, &constants, &PyList_Type,
                        &results, &workspace, &keep_workspace, &release_gil)) {
    return nullptr;
  }
  auto run = std::make_unique<Run>();
  run->function = reinterpret_cast<decltype(run->function)>(function);
  run->arguments = arguments;
  run->workspace = workspace;
  run->keep_workspace = keep_workspace;
  run->release_gil = release_gil;
  run->owner.reset(PyTuple_Pack(2, library, constants));
  if (!run->owner || !read_layouts(results, run->results)) return nullptr;
  if (!all_tensors(PySequence_Fast_ITEMS(constants), PyTuple_GET_SIZE(constants))) return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(constants); ++i) {
    run->constants.push_back(address_of(PyTuple_GET_ITEM(constants, i)));
  }
  Owned capsule(PyCapsule_New(run.get(), kRunCapsule, [](PyObject* dying) { delete run_in(dying); }));
  if (!capsule) return nullptr;
  run.release();
  return PyCFunction_New(&run_method, capsule.get());
}

struct Checks {
  std::vector<Layout> inputs;
  std::vector<bool> mutated;  // for each input
  std::vector<std::pair<size_t, long>> bumps;  // for each mutated input: its position, and by how many versions
  int threads;

  // Fills `addresses` if the code can run on these tensors.
  bool admit(PyObject* const* tensors, size_t count, Addresses& addresses) const {
    if (count != inputs.size() || at::get_num_threads() != threads) return false;
    try {
      addresses.resize_for_overwrite(count);
      for (size_t i = 0; i < count; ++i) {
        if (!admit_one(tensors[i], inputs[i], mutated[i], addresses[i])) return false;
      }
      return bumps.empty() || !overlap(addresses);
    } catch (const std::exception&) {
      return false;  // a storage that refuses access
    }
  }

  void bump(PyObject* const* tensors) const {
    for (const auto& [position, times] : bumps) {
      c10::TensorImpl* tensor = impl_of(tensors[position]);
      for (long left = tensor->is_inference() ? 0 : times; left > 0; --left) tensor->bump_version();
    }
  }

 private:
  static bool admit_one(PyObject* object, const Layout& layout, bool mutated, char*& address) {
    if (!fastexec::is_plain_tensor(object)) return false;
    c10::TensorImpl* tensor = impl_of(object);
    if (!layout.describes(tensor) || !tensor->unsafe_storage()) return false;
    if (mutated && tensor->is_inference() && !c10::InferenceMode::is_enabled()) return false;
    const c10::Storage& storage = tensor->unsafe_storage();
    // Asking for mutable data gives a copy-on-write tensor its own memory.
    auto* base = static_cast<char*>(mutated ? storage.mutable_data() : const_cast<void*>(storage.data()));
    const size_t itemsize = layout.dtype.itemsize(), start = tensor->storage_offset() * itemsize;
    address = base + start;
    const bool reachable = (kReadsAnyAddress && !mutated) || (reinterpret_cast<uintptr_t>(base) & (itemsize - 1)) == 0;
    return layout.bytes == 0 || (base && reachable && start + layout.bytes <= storage.nbytes());
  }

  // Whether a mutated input shares bytes with another. An optimizer has hundreds of them, hence the sort.
  bool overlap(const Addresses& addresses) const {
    c10::SmallVector<std::pair<uintptr_t, size_t>, 16> starts;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].bytes) starts.emplace_back(reinterpret_cast<uintptr_t>(addresses[i]), i);
    }
    std::sort(starts.begin(), starts.end());
    uintptr_t any_end = 0, mutated_end = 0;
    for (const auto& [start, i] : starts) {
      if (start < (mutated[i] ? any_end : mutated_end)) return true;
      any_end = std::max(any_end, start + inputs[i].bytes);
      if (mutated[i]) mutated_end = std::max(mutated_end, start + inputs[i].bytes);
    }
    return false;
  }
};

struct Entry {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* body;
  PyObject* otherwise;
  const Run* run;  // that of `body`, if it is one
  const Checks* checks;
  bool single;
};

C10_NOINLINE PyObject* call_python_body(const Entry* entry, PyObject* const* tensors, size_t count) {
  c10::AutoGradMode no_grad(false);
  c10::impl::ExcludeDispatchKeyGuard below_autograd_and_autocast(kModes);
  Owned results(PyObject_Vectorcall(entry->body, tensors, count, nullptr));
  return results && entry->single ? PySequence_GetItem(results.get(), 0) : results.release();
}

PyObject* call_entry(PyObject* self, PyObject* const* tensors, size_t flagged_count, PyObject* keywords) {
  const auto* entry = reinterpret_cast<Entry*>(self);
  const size_t count = PyVectorcall_NARGS(flagged_count);
  Addresses addresses;
  if (!keywords && entry->checks->admit(tensors, count, addresses)) {
    const Run* run = entry->run;
    PyObject* result = run ? run->call(addresses, entry->single) : call_python_body(entry, tensors, count);
    if (result) {
      entry->checks->bump(tensors);
      return result;
    }
    // Running again would mutate twice, or swallow an interrupt.
    if (!entry->checks->bumps.empty() || !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
  }
  return PyObject_Vectorcall(entry->otherwise, tensors, flagged_count, keywords);
}

// An Entry is immutable, so like a tuple it needs no tp_clear: some other member of a cycle has one.
int traverse_entry(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(reinterpret_cast<Entry*>(self)->body);
  Py_VISIT(reinterpret_cast<Entry*>(self)->otherwise);
  return 0;
}

void free_entry(PyObject* self) {
  auto* entry = reinterpret_cast<Entry*>(self);
  PyObject_GC_UnTrack(self);
  Py_DECREF(entry->body);
  Py_DECREF(entry->otherwise);
  delete entry->checks;
  PyObject_GC_Del(self);
}

PyTypeObject entry_type = {PyVarObject_HEAD_INIT(nullptr, 0) "fastexec.NativeRegion", sizeof(Entry)};

PyObject* make_entry(PyObject*, PyObject* args) {
  PyObject *body, *inputs, *bumps, *otherwise;
  int single;
  auto checks = std::make_unique<Checks>();
  if (!PyArg_ParseTuple(args, "OO!O!iOp", &body, &PyList_Type, &inputs, &PyDict_Type, &bumps, &checks->threads,
                        &otherwise, &single) ||
      !read_layouts(inputs, checks->inputs)) {
    return nullptr;
  }
  checks->mutated.resize(checks->inputs.size());
  PyObject *position, *count;
  for (Py_ssize_t cursor = 0; PyDict_Next(bumps, &cursor, &position, &count);) {
    const size_t index = PyLong_AsSize_t(position);
    const long times = PyLong_AsLong(count);
    if (index >= checks->inputs.size() || times < 0) return PyErr_Format(PyExc_ValueError, "bad bumps: %R", bumps);
    checks->mutated[index] = true;
    checks->bumps.emplace_back(index, times);
  }
  const bool is_run = PyCFunction_Check(body) && PyCFunction_GET_FUNCTION(body) == run_method.ml_meth;
  const Run* run = is_run ? run_in(PyCFunction_GET_SELF(body)) : nullptr;
  if (run && (run->arguments != PyList_GET_SIZE(inputs) || (single && run->results.size() != 1))) {
    return PyErr_Format(PyExc_ValueError, "the run does not fit the entry");
  }
  Entry* entry = PyObject_GC_New(Entry, &entry_type);
  if (!entry) return nullptr;
  entry->vectorcall = call_entry;
  entry->body = Py_NewRef(body);
  entry->otherwise = Py_NewRef(otherwise);
  entry->run = run;
  entry->checks = checks.release();
  entry->single = single;
  PyObject_GC_Track(entry);
  return reinterpret_cast<PyObject*>(entry);
}

PyMethodDef methods[] = {
    {"make_run", make_run, METH_VARARGS,
     "make_run(library, address, arguments, constants, results, workspace, keep_workspace, release_gil)"},
    {"make_entry", make_entry, METH_VARARGS, "make_entry(body, inputs, bumps, threads, otherwise, single)"},
    {nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fastexec_runtime", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_fastexec_runtime() {
  entry_type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
  entry_type.tp_vectorcall_offset = offsetof(Entry, vectorcall);
  entry_type.tp_call = PyVectorcall_Call;
  entry_type.tp_traverse = traverse_entry;
  entry_type.tp_dealloc = free_entry;
  return PyType_Ready(&entry_type) < 0 ? nullptr : PyModule_Create(&definition);
}
