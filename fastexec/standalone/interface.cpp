// The functions of fastexec.h, and a few more that only native.py calls. No exception leaves them.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "model.h"

using namespace fastexec;

struct fastexec_program : Model {
  using Model::Model;
};

static_assert(FASTEXEC_MAX_RANK == kMostDimensions && FASTEXEC_UINT8 == int(DType::kUInt8));

extern "C" {
// The best one that this processor has, unless ATEN_CPU_CAPABILITY lowers it, as it does for torch.
FASTEXEC_API const char* fastexec_internal_instruction_set();
// With `bytes`, `name` is only for errors. Without `kernels`, that library is the one beside this one.
FASTEXEC_API fastexec_program* fastexec_internal_load(const char* name, const void* bytes, size_t size,
                                                      const fastexec_options* options, const char* kernels,
                                                      CallTorch call_torch);
// A tensor of the file, or without a name the whole file. Returns null if there is no such tensor.
FASTEXEC_API const char* fastexec_internal_bytes(const fastexec_program* program, const char* name, size_t* size);
FASTEXEC_API uint64_t fastexec_internal_checksum(const char* bytes, size_t size);
}

namespace {

constexpr int kMostThreads = 1024;

// Of a fixed size, so that a lack of memory can be reported too.
thread_local char last_error[2048];

void note_error(std::initializer_list<std::string_view> pieces) {
  size_t length = 0;
  for (const std::string_view piece : pieces) length += piece.copy(last_error + length, sizeof last_error - 1 - length);
  last_error[length] = '\0';
}

class OpenFile {
 public:
  // Opening a pipe must not wait for a writer.
  explicit OpenFile(const char* path) : descriptor_(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail();
  }
  ~OpenFile() { close(descriptor_); }

  Index size() const {
    struct stat status;
    if (fstat(descriptor_, &status)) fail();
    if (!S_ISREG(status.st_mode)) throw BadFile("is not a regular file");
    return status.st_size;
  }

  void read(char* to, Index offset, Index bytes) const {
    for (Index done = 0; done < bytes;) {
      const ssize_t count = pread(descriptor_, to + done, bytes - done, offset + done);
      if (count == 0) throw BadFile("was cut short while it was being read");
      if (count < 0 && errno != EINTR) fail();
      done += std::max<ssize_t>(count, 0);
    }
  }

 private:
  [[noreturn]] static void fail() { throw BadFile("cannot be read: " + std::generic_category().message(errno)); }

  const int descriptor_;
};

File read_file(const char* path, const char* bytes, size_t size, Index memory_limit) {
  if (bytes) {
    return File(
        size, [&](char* to, Index offset, Index count) { std::memcpy(to, bytes + offset, count); }, memory_limit);
  }
  const OpenFile file(path);
  return File(file.size(), [&](char* to, Index offset, Index count) { file.read(to, offset, count); }, memory_limit);
}

std::string own_folder() {
  Dl_info self;
  const std::string path = dladdr(reinterpret_cast<void*>(&own_folder), &self) ? self.dli_fname : "";
  const std::unique_ptr<char, void (*)(void*)> whole(realpath(path.c_str(), nullptr), std::free);
  const std::string found = whole ? whole.get() : path;
  return found.substr(0, found.rfind('/') + 1);
}

// Found at once, since the path may be relative to a working directory that changes.
const std::string kOwnFolder = own_folder();

FindKernel open_kernels(const char* given) {
  const std::string path = given ? given : kOwnFolder + "libfastexec-" + fastexec_internal_instruction_set() + ".so";
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const find = library ? dlsym(library, "fastexec_find_kernel") : nullptr;
  if (!find) throw BadFile(std::string("cannot run without the library of kernels: ") + dlerror());
  return reinterpret_cast<FindKernel>(find);
}

const char* describe(const std::vector<Port>& ports, int index, fastexec_tensor* tensor) {
  if (index < 0 || index >= std::ssize(ports)) {
    note_error({"the program has no tensor at this index"});
    return nullptr;
  }
  const Port& port = ports[index];
  *tensor = {nullptr, int32_t(port.dtype), int32_t(port.sizes.size()), {}};
  std::copy(port.sizes.begin(), port.sizes.end(), tensor->sizes);
  return port.name.c_str();
}

}  // namespace

const char* fastexec_internal_instruction_set() {
#ifdef __x86_64__
  const char* const variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view wanted = variable ? variable : "";
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && wanted != "default") return has_avx512 && wanted != "avx2" ? "avx512" : "avx2";
#endif
  return "portable";
}

fastexec_program* fastexec_internal_load(const char* name, const void* bytes, size_t size,
                                         const fastexec_options* options, const char* kernels, CallTorch call_torch) {
  const fastexec_options given = options ? *options : fastexec_options{};
  if (!name || given.threads < 0 || given.threads > kMostThreads || given.memory_limit < 0) {
    note_error({"expected a file, up to 1024 threads, and a memory limit that is not negative"});
    return nullptr;
  }
  const Index machine = Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  const Index limit = std::min<Index>(given.memory_limit ? given.memory_limit : machine, 1LL << 46);
  try {
    File file = read_file(name, static_cast<const char*>(bytes), size, limit);
    return new fastexec_program(Contents(std::move(file), open_kernels(kernels), call_torch != nullptr),
                                std::max(given.threads, 1), limit, call_torch);
  } catch (const BadFile& error) {
    note_error({name, " ", error.what(), "."});
  } catch (const std::bad_alloc&) {
    note_error({name, " is too large for the memory that is free."});
  } catch (const std::system_error& error) {
    note_error({name, " cannot start its threads: ", error.what(), "."});
  } catch (const std::exception& error) {
    note_error({name, " is damaged: ", error.what(), ". Copy or export it again."});
  }
  return nullptr;
}

const char* fastexec_internal_bytes(const fastexec_program* program, const char* name, size_t* size) {
  try {
    const std::span<char> found = name ? program->contents.file.tensor(name) : program->contents.file.bytes();
    *size = found.size();
    return found.data();
  } catch (const std::exception& error) {
    note_error({error.what()});
    return nullptr;
  }
}

uint64_t fastexec_internal_checksum(const char* bytes, size_t size) { return checksum_of({bytes, size}); }

fastexec_program* fastexec_load(const char* path, const fastexec_options* options) {
  return fastexec_internal_load(path, nullptr, 0, options, nullptr, nullptr);
}

fastexec_program* fastexec_load_bytes(const void* bytes, size_t size, const fastexec_options* options) {
  return fastexec_internal_load(bytes ? "the file" : nullptr, bytes, size, options, nullptr, nullptr);
}

void fastexec_free(fastexec_program* program) { delete program; }

const char* fastexec_describe(const fastexec_program* program) { return program->description.c_str(); }

int fastexec_input_count(const fastexec_program* program) { return program->contents.inputs.size(); }

int fastexec_output_count(const fastexec_program* program) { return program->contents.outputs.size(); }

const char* fastexec_describe_input(const fastexec_program* program, int index, fastexec_tensor* tensor) {
  return describe(program->contents.inputs, index, tensor);
}

const char* fastexec_describe_output(const fastexec_program* program, int index, fastexec_tensor* tensor) {
  return describe(program->contents.outputs, index, tensor);
}

int fastexec_writes_input(const fastexec_program* program, int index) {
  return index >= 0 && index < fastexec_input_count(program) && program->contents.inputs[index].is_written;
}

int fastexec_run(fastexec_program* program, const fastexec_tensor* inputs, int input_count, fastexec_tensor* outputs,
                 int output_count) {
  if (!program || input_count < 0 || output_count < 0 || (input_count && !inputs) || (output_count && !outputs)) {
    note_error({"expected a program, its inputs, and room for its outputs"});
    return FASTEXEC_WRONG_INPUT;
  }
  try {
    program->run({inputs, size_t(input_count)}, {outputs, size_t(output_count)});
    return FASTEXEC_OK;
  } catch (const WrongCall& error) {
    note_error({error.what(), "."});
    return error.status;
  } catch (const std::bad_alloc&) {
    note_error({"the call needs more memory than is free."});
  } catch (const std::exception& error) {
    note_error({error.what(), "."});
  }
  return FASTEXEC_FAILED;
}

void fastexec_reset(fastexec_program* program) { program->contents.reset(); }

const char* fastexec_last_error(void) { return last_error; }
