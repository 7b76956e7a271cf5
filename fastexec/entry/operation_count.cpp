#include "host_call.h"
// Python.h must come first.
#include <ATen/record_function.h>

#include <string_view>

namespace fastexec {
namespace {

// These bring data into a tensor or out of it, which host code is there for.
constexpr std::string_view kConversions[] = {
    "aten::to",   "aten::lift_fresh", "aten::detach",       "aten::detach_",     "aten::empty",
    "aten::item", "aten::is_nonzero", "aten::resolve_conj", "aten::resolve_neg", "aten::_local_scalar_dense",
};

thread_local struct {
  long operations = 0;
  int open_operations = 0, counts_alive = 0;
  at::CallbackHandle callback = 0;
} thread;

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& operation) {
  if (thread.open_operations++ == 0) {
    thread.operations += std::ranges::find(kConversions, operation.name()) == std::end(kConversions);
  }
  return nullptr;
}

void on_end(const at::RecordFunction&, at::ObserverContext*) { --thread.open_operations; }

}  // namespace

OperationCount::OperationCount() : start_(thread.operations) {
  if (!thread.counts_alive) {
    const auto callback = at::RecordFunctionCallback(on_start, on_end).scopes({at::RecordScope::FUNCTION});
    thread.callback = at::addThreadLocalCallback(callback);
  }
  ++thread.counts_alive;
}

OperationCount::~OperationCount() {
  if (!--thread.counts_alive) at::removeCallback(thread.callback);
}

long OperationCount::so_far() const { return thread.operations - start_; }

}  // namespace fastexec
