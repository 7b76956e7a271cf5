// The kernels of the library, by name.

#include <map>
#include <string_view>

#include "kernel.h"

namespace {

std::map<std::string_view, fastexec::Prepare>& kernels() {
  static std::map<std::string_view, fastexec::Prepare> table;
  return table;
}

}  // namespace

fastexec::Registration::Registration(const char* name, Prepare prepare) { kernels()[name] = prepare; }

fastexec::Prepare fastexec_find_kernel(const char* name) {
  const auto found = kernels().find(name);
  return found == kernels().end() ? nullptr : found->second;
}
