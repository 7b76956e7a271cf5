// The autograd nodes of a Repeat. One node stands for many runs of forward programs, and runs their backward programs
// in reverse. tape.h makes these nodes.

#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <map>
#include <mutex>

#include "call.h"
#include "repeat_values.h"

namespace fastexec::repeat {

namespace autograd = torch::autograd;

// torch has changed from one kind of smart pointer to another.
using NodePointer = decltype(autograd::Edge::function);

template <class Node, class Pointer = NodePointer>
Pointer new_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return Pointer(new Node, [](auto* node) { deleteNode(static_cast<typename Pointer::element_type*>(node)); });
  } else {
    return c10::make_intrusive<std::conditional_t<true, Node, Pointer>>();
  }
}

// A backward program. Its inputs are a record's kept values, the gradients of its outputs, and then a sum for each of
// `touched`, to which it adds the gradient of that source.
struct Backward {
  const TorchProgram* program;
  std::shared_ptr<const Plan> plan;
  std::vector<int> touched;
};

// How gradients pass through a forward program, as `Derivative` in entry/repeat/derivatives.py describes it.
class Derivative {
 public:
  enum Form { kItself, kDetached, kData };

  // Positions among the program's inputs and then its outputs.
  std::vector<int> sources, outputs;
  std::vector<std::pair<int, int>> kept;  // each with its Form
  size_t checked;                         // how many of the first must keep their version

  explicit Derivative(py::handle description)
      : sources(description.attr("sources").cast<std::vector<int>>()),
        outputs(description.attr("outputs").cast<std::vector<int>>()),
        kept(description.attr("kept").cast<std::vector<std::pair<int, int>>>()),
        checked(description.attr("checked").cast<size_t>()),
        description_(description.inc_ref()) {}
  Derivative(const Derivative&) = delete;

  // The last node may die in any thread.
  ~Derivative() {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    description_.dec_ref();
  }

  py::handle description() const { return description_; }

  // `present` has a bit for each output with a gradient. Returns null if there can be no such program.
  const Backward* backward(uint64_t present) const {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = backwards_.find(present); found != backwards_.end()) return found->second.get();
    }
    std::unique_ptr<Backward> built = build(present);
    const std::lock_guard lock(mutex_);
    return backwards_.emplace(present, std::move(built)).first->second.get();
  }

 private:
  // The description keeps the program alive.
  std::unique_ptr<Backward> build(uint64_t present) const {
    const py::gil_scoped_acquire gil;
    const py::object built = owned(PyObject_CallMethod(description_.ptr(), "backward", "K", present));
    if (built.is_none()) return nullptr;
    const auto [loaded, touched] = built.cast<std::pair<py::object, std::vector<int>>>();
    TorchProgram& program = loaded.cast<TorchProgram&>();
    return std::make_unique<Backward>(Backward{&program, plan_for(program, {}), touched});
  }

  py::handle description_;
  mutable std::mutex mutex_;
  mutable std::map<uint64_t, std::unique_ptr<Backward>> backwards_;
};

// What one run of a forward program has left for the backward pass.
struct Record {
  // A tensor (kMade), a part of `memory` (kObject), or a number.
  struct Kept {
    Value::Kind kind;
    Index bits;  // the tensor's version, the part's length, or the number
    at::Tensor tensor = {};
    char* part = nullptr;
  };

  std::shared_ptr<const Derivative> derivative;
  std::vector<Kept> kept;
  c10::SmallVector<int, 8> sources;     // each is a value that an earlier record made, or the complement of an edge
  int first_output;                     // the values that it makes follow each other
  std::shared_ptr<char[]> memory = {};  // of the program's outputs that only the backward pass needs
  bool is_released = false;

  bool is_overwritten(size_t at) const {
    return at < derivative->checked && kept[at].tensor.defined() && version_of(kept[at].tensor) != kept[at].bits;
  }
};

// Stands before a weight that many nodes use. They add to its sum directly, which spares autograd a tensor and an
// addition for each.
class GradientSum : public autograd::Node {
 public:
  std::string name() const override { return "FastexecSumBackward"; }

  // The sum of the backward pass that is running. Another thread may run another pass over the same graph.
  char* sum(const Plan& plan, const Window& window) {
    const std::lock_guard lock(mutex_);
    at::Tensor& found = sums_[autograd::get_current_graph_task_id()];
    if (!found.defined()) found = new_zeros(plan, window);
    return static_cast<char*>(found.mutable_data_ptr());
  }

 protected:
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    const auto found = sums_.extract(autograd::get_current_graph_task_id());
    if (!found) return std::move(grads);
    return {grads[0].defined() ? grads[0].add(found.mapped()) : found.mapped()};
  }

 private:
  std::map<int, at::Tensor> sums_;
};

// Stands for a graph that a backward pass has freed, as `Spent` in graph/differentiation.py does.
class SpentBackward : public autograd::Node {
 public:
  std::string complaint;

  std::string name() const override { return "SpentBackward"; }

 protected:
  autograd::variable_list apply(autograd::variable_list&&) override { throw std::runtime_error(complaint); }
};

// The node of some records. Values are numbered within it.
class RepeatBackward : public autograd::Node {
 public:
  // What is at the end of an edge, if that can be given a gradient directly. It spares autograd a tensor.
  struct Receiver {
    GradientSum* sum = nullptr;
    RepeatBackward* node = nullptr;  // only for a value that Python has never seen, which can have no hooks
    int value = kNone;               // of that node
  };

  std::vector<Record> records;
  std::vector<int> exported;        // for each gradient that it is given, the value
  std::vector<Receiver> receivers;  // for each edge
  int value_count = 0;

  std::string name() const override { return "FastexecRepeatBackward"; }
  void will_release_variables() override { releases_ = true; }

 protected:
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    const bool releases = releases_.exchange(false);
    bool is_usual = !c10::GradMode::is_enabled() && !autograd::AnomalyMode::is_enabled() &&
                    (c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set).empty() &&
                    std::all_of(grads.begin(), grads.end(), is_plain);
    const auto arrived = received_.extract(autograd::get_current_graph_task_id());
    Gradients gradients = arrived ? std::move(arrived.mapped()) : Gradients(value_count);
    const std::vector<Visit> visits = visits_for(grads, gradients, is_usual);
    if (visits.empty()) return autograd::variable_list(num_outputs());
    if (!is_usual || has_two_gradients(grads, gradients)) add_to_grads(grads, gradients);
    autograd::variable_list found = is_usual ? run(visits, grads, gradients) : by_autograd(visits, grads);
    // As in eager, only what this pass has reached is freed, and only saved tensors are missed later.
    for (const Visit& visit : visits) {
      if (!releases || !visit.record->derivative->checked) continue;
      visit.record->kept = std::vector<Record::Kept>();
      visit.record->memory = nullptr;
      visit.record->is_released = true;
    }
    return found;
  }

 private:
  struct Visit {
    Record* record;
    const Backward* backward;
  };
  using Memory = std::unique_ptr<char[]>;
  using Gradients = std::vector<Memory>;  // by value, each contiguous

  static char* sum_in(Memory& gradient, const Plan& plan, const Window& window) {
    if (!gradient) gradient.reset(new char[plan.numel(window) * window.type.bytes]());
    return gradient.get();
  }

  // Under `torch.autograd.grad`, a node may be left out, or only be shown the gradients that come to it.
  static bool will_run(autograd::Node* node) {
    const auto* plans = autograd::get_current_graph_task_exec_info();
    if (!plans || plans->empty()) return true;
    const auto found = plans->find(node);
    return found != plans->end() && found->second.needed_;
  }

  // Where another node adds up the gradient of a value, in the backward pass that is running.
  char* receive(int value, const Plan& plan, const Window& window) {
    const std::lock_guard lock(mutex_);
    Gradients& gradients = received_.try_emplace(autograd::get_current_graph_task_id(), value_count).first->second;
    return sum_in(gradients[value], plan, window);
  }

  bool has_two_gradients(const autograd::variable_list& grads, const Gradients& received) const {
    for (size_t at = 0; at < grads.size(); ++at) {
      if (grads[at].defined() && received[exported[at]]) return true;
    }
    return false;
  }

  // Moves what it has received directly to the gradients that came from autograd.
  void add_to_grads(autograd::variable_list& grads, Gradients& received) const {
    for (size_t at = 0; at < grads.size(); ++at) {
      const Memory gradient = std::move(received[exported[at]]);
      if (!gradient) continue;
      const at::Tensor tensor = at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(input_metadata(at).shape_as_dim_vector()),
                                                      c10::typeMetaToScalarType(input_metadata(at).dtype()));
      std::copy_n(gradient.get(), tensor.nbytes(), static_cast<char*>(tensor.mutable_data_ptr()));
      grads[at] = grads[at].defined() ? grads[at].add(tensor) : tensor;
    }
  }

  static bool is_plain(const at::Tensor& grad) {
    return !grad.defined() || (is_plain_on_cpu(grad.unsafeGetTensorImpl()) && !grad._fw_grad(/*level=*/0).defined());
  }

  // `like` is another record that fits, or null. Most of their tensors are the same weights.
  static bool fits(const Record& record, const Backward& backward, const Record* like) {
    for (size_t at = 0; at < record.kept.size(); ++at) {
      const Record::Kept& kept = record.kept[at];
      if (kept.kind != Value::kMade) continue;
      if (like && like->kept[at].tensor.is_same(kept.tensor) && like->kept[at].bits == kept.bits) continue;
      const c10::TensorImpl* tensor = kept.tensor.unsafeGetTensorImpl();
      if (record.is_overwritten(at) || !base_of_input(*backward.program, *backward.plan, at, tensor)) return false;
    }
    return true;
  }

  // The records that a gradient reaches, the latest first. Clears `is_usual` unless programs can serve all of them.
  std::vector<Visit> visits_for(const autograd::variable_list& grads, const Gradients& received, bool& is_usual) {
    std::vector<char> has_gradient(value_count);
    for (size_t at = 0; at < grads.size(); ++at)
      has_gradient[exported[at]] = grads[at].defined() || received[exported[at]];
    std::vector<Visit> visits;
    uint64_t last_present = 0;
    for (auto record = records.rbegin(); record != records.rend(); ++record) {
      uint64_t present = 0;
      for (size_t at = 0; at < record->derivative->outputs.size(); ++at) {
        present |= uint64_t(has_gradient[record->first_output + at]) << at;
      }
      if (!present) continue;
      TORCH_CHECK(!record->is_released, autograd::ERR_BACKWARD_TWICE);
      const Record* like = nullptr;
      const Backward* backward = nullptr;
      if (is_usual) {
        const bool is_alike = !visits.empty() && visits.back().record->derivative == record->derivative &&
                              std::exchange(last_present, present) == present;
        like = is_alike ? visits.back().record : nullptr;
        backward = is_alike ? visits.back().backward : record->derivative->backward(last_present = present);
      }
      is_usual = backward && fits(*record, *backward, like);
      for (size_t at = 0; at < (backward ? backward->touched.size() : record->sources.size()); ++at) {
        const int source = record->sources[backward ? backward->touched[at] : at];
        if (source >= 0) has_gradient[source] = true;
      }
      visits.push_back({&*record, backward});
    }
    return visits;
  }

  // Returns the end of what it has written.
  static char* pack(char* to, const char* from, const at::Tensor& tensor, Index dim) {
    const Index element = tensor.itemsize();
    if (dim == tensor.dim()) return std::copy_n(from, element, to);
    if (dim + 1 == tensor.dim() && tensor.stride(dim) == 1) return std::copy_n(from, tensor.size(dim) * element, to);
    for (Index at = 0; at < tensor.size(dim); ++at)
      to = pack(to, from + at * tensor.stride(dim) * element, tensor, dim + 1);
    return to;
  }

  static Memory contiguous_copy(const at::Tensor& grad) {
    Memory copy(new char[grad.nbytes()]);
    const char* const from = static_cast<const char*>(grad.const_data_ptr());
    if (grad.numel())
      grad.is_contiguous() ? std::copy_n(from, grad.nbytes(), copy.get()) : pack(copy.get(), from, grad, 0);
    return copy;
  }

  autograd::variable_list run(const std::vector<Visit>& visits, const autograd::variable_list& grads,
                              Gradients& gradients) {
    for (size_t at = 0; at < grads.size(); ++at) {
      if (grads[at].defined()) gradients[exported[at]] = contiguous_copy(grads[at]);
    }
    autograd::variable_list found(num_outputs());
    std::vector<char*> edge_sums(num_outputs());
    const auto sum_for = [&](int source, const Plan& plan, const Window& window) {
      if (source >= 0) return sum_in(gradients[source], plan, window);
      const int edge = ~source;
      if (edge_sums[edge]) return edge_sums[edge];
      if (const auto [sum, node, value] = receivers[edge]; (sum || node) && will_run(next_edge(edge).function.get())) {
        return edge_sums[edge] = sum ? sum->sum(plan, window) : node->receive(value, plan, window);
      }
      found[edge] = new_zeros(plan, window);
      return edge_sums[edge] = static_cast<char*>(found[edge].mutable_data_ptr());
    };
    std::map<const Backward*, Frame> frames;
    for (const auto [record, backward] : visits) {
      const TorchProgram& program = *backward->program;
      const Plan& plan = *backward->plan;
      Frame& frame = frames.try_emplace(backward, program, plan).first->second;
      size_t input = 0;
      const auto give = [&](char* base) { frame.bases[plan.inputs[input++].slot] = base; };
      for (Record::Kept& kept : record->kept) {
        if (kept.kind == Value::kMade) {
          give(static_cast<char*>(const_cast<void*>(kept.tensor.const_data_ptr())) - plan.inputs[input].offset);
        } else {
          give(kept.kind == Value::kObject ? kept.part : reinterpret_cast<char*>(&kept.bits));
        }
      }
      const std::span outputs(&gradients[record->first_output], record->derivative->outputs.size());
      for (const Memory& gradient : outputs) {
        if (gradient) give(gradient.get());
      }
      for (const int at : backward->touched) {
        give(sum_for(record->sources[at], plan, program.windows[program.inputs[input]]));
      }
      frame.run();
      frame.start_over();
      for (Memory& gradient : outputs) gradient.reset();
    }
    return found;
  }

  // A part of memory becomes a bytearray.
  static py::object to_python(const Record::Kept& kept) {
    if (kept.kind == Value::kMade) return py::cast(kept.tensor);
    if (kept.kind == Value::kObject) return py::bytearray(kept.part, kept.bits);
    if (kept.kind == Value::kFloat) return py::float_(c10::bit_cast<double>(kept.bits));
    return kept.kind == Value::kBool ? py::object(py::bool_(kept.bits)) : py::int_(kept.bits);
  }

  // For `create_graph=True` and all else that is unusual, Python gives each record the node that a single trip has.
  autograd::variable_list by_autograd(const std::vector<Visit>& visits, const autograd::variable_list& grads) {
    const py::gil_scoped_acquire gil;
    py::list described, given, wanted;
    for (auto visit = visits.rbegin(); visit != visits.rend(); ++visit) {
      const Record& record = *visit->record;
      py::list kept, overwritten;
      for (size_t at = 0; at < record.kept.size(); ++at) {
        kept.append(to_python(record.kept[at]));
        overwritten.append(record.is_overwritten(at));
      }
      const std::vector<int> sources(record.sources.begin(), record.sources.end());
      described.append(
          py::make_tuple(record.derivative->description(), kept, overwritten, sources, record.first_output));
    }
    for (size_t at = 0; at < grads.size(); ++at) {
      if (grads[at].defined()) given.append(py::make_tuple(exported[at], grads[at]));
    }
    for (size_t edge = 0; edge < num_outputs(); ++edge) wanted.append(task_should_compute_output(edge));
    const py::cpp_function join([this](const at::Tensor& tensor, size_t edge) {
      const NodePointer through = new_node<autograd::Identity>();
      through->set_next_edges({next_edges().at(edge)});
      autograd::impl::set_gradient_edge(tensor, {through, through->add_input_metadata(tensor)});
    });
    const py::object found = records[0].derivative->description().attr("by_autograd")(described, given, wanted, join);
    autograd::variable_list tensors;
    for (const py::handle each : found) tensors.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
    return tensors;
  }

  std::atomic<bool> releases_ = false;
  std::map<int, Gradients> received_;  // by backward pass
};

}  // namespace fastexec::repeat
