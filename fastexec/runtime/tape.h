// Notes what the forward programs of a Repeat keep for the backward pass, and later turns those records into a few
// autograd nodes.
//
// A node for each trip would cost more than a small trip does. One node for all would show: a hook on a result would
// miss the gradient that comes from later trips, and a backward pass would visit weights that its loss has not used. So
// records share a node only if they depend on the same nodes outside, and none of them reads a result of that node
// which Python has seen.

#pragma once

#include <bit>
#include <numeric>

#include "tape_nodes.h"

namespace fastexec::repeat {

class Tape {
 public:
  // Changes whenever the numbers of edges become void.
  int generation() const { return generation_; }

  // The place of a value that waits for its node, or kNone. One that Python has seen may come back as an object.
  int place_of(const Value& value) const {
    if (value.made()) return value.made()->on_tape;
    const at::Tensor* tensor = waiting_ ? value.tensor() : nullptr;
    return tensor && autograd::impl::grad_fn_unsafe(*tensor) == waiting_.get() ? tensor->output_nr() : kNone;
  }

  // The tensor for a record to keep. It never gets a history, so a node that holds it does not hold itself.
  const at::Tensor& without_history(int place) const { return values_[place].value.made()->tensor; }

  // A source as a record names it.
  int source(const Value& value) {
    if (const int place = place_of(value); place != kNone) return place;
    // A leaf that a trip has made, by `detach().requires_grad_()`, gets its node only if a gradient can come to it.
    if (value.made() && !value.object() && !autograd::impl::grad_fn_unsafe(*value.tensor())) {
      if (edges_.empty() || !edges_.back().tensor.is_same(*value.tensor())) edges_.push_back({{}, *value.tensor()});
      return ~int(edges_.size() - 1);
    }
    autograd::Edge edge = autograd::impl::gradient_edge(*value.tensor());
    const auto [found, is_new] = edge_numbers_.try_emplace(edge, edges_.size());
    if (is_new) edges_.push_back({std::move(edge), *value.tensor()});
    return ~found->second;
  }

  // Its outputs must follow.
  Record& add_record(std::shared_ptr<const Derivative> derivative) {
    return records_.emplace_back(Record{std::move(derivative), {}, {}, int(values_.size())});
  }

  void add_output(const Value& value) {
    value.made()->on_tape = values_.size();
    values_.push_back({value, int(records_.size()) - 1});
  }

  // The Python object of any value, borrowed. Until `seal`, one from the tape has a placeholder for its node. So it may
  // be stored and looked at, but nothing may be computed from it.
  PyObject* show(Value& value) {
    Made* const made = value.made();
    if (!made || made->on_tape == kNone || made->object) return value.box();
    if (!waiting_) waiting_ = new_node<autograd::Identity>();
    const at::Tensor shown = made->tensor.tensor_data();
    autograd::impl::set_gradient_edge(shown, {waiting_, uint32_t(made->on_tape)});
    return (made->object = owned(THPVariable_Wrap(shown))).ptr();
  }

  // Gives each value that Python has seen its node, and empties the tape. With `keeps_registers`, those that a register
  // still holds get one too.
  void seal(bool keeps_registers) {
    if (records_.empty()) return;
    for (Taped& each : values_) {
      if (keeps_registers && each.value.made()->references > 1) show(each.value);
    }
    std::vector<Group> groups = grouped(needed_records());
    std::stable_sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) { return a.depth < b.depth; });
    for (const Group& group : groups) make_node(group);
    for (Taped& each : values_) {
      Made& made = *each.value.made();
      made.on_tape = made.layout = kNone;
      if (!made.object) continue;
      made.tensor = THPVariable_Unpack(made.object.ptr());
      autograd::impl::set_gradient_edge(made.tensor, each.edge);
    }
    records_.clear(), values_.clear(), edges_.clear(), edge_numbers_.clear();
    ++generation_;
  }

 private:
  // With more users than this, an edge gets a GradientSum.
  static constexpr int kMostPlainUsers = 4;
  static constexpr int kMostNodes = 64;

  struct Taped {
    Value value;
    int record;
    bool is_exported = false;  // Python or another node needs it
    int in_node = kNone;       // its number within its node
    autograd::Edge edge = {};

    bool is_shown() const { return bool(value.made()->object); }
  };

  // A way out of the tape.
  struct Outside {
    std::optional<autograd::Edge> known_edge;
    at::Tensor tensor;
    int users = 0, last_user = kNone;  // among the groups
    NodePointer sum = {};

    const autograd::Edge& edge() {
      if (!known_edge) known_edge = autograd::impl::gradient_edge(tensor);
      return *known_edge;
    }
  };

  // The records of one node. It has edges only to earlier groups of its depth, and to groups of a lower one.
  struct Group {
    int depth;
    std::vector<int> records;
  };

  std::vector<int> needed_records() const {
    std::vector<char> is_needed(records_.size());
    for (const Taped& each : values_) is_needed[each.record] |= each.is_shown();
    std::vector<int> needed;
    for (int at = records_.size() - 1; at >= 0; --at) {
      if (!is_needed[at]) continue;
      needed.push_back(at);
      for (const int source : records_[at].sources) {
        if (source >= 0) is_needed[values_[source].record] = true;
      }
    }
    std::reverse(needed.begin(), needed.end());
    return needed;
  }

  std::vector<Group> grouped(const std::vector<int>& needed) {
    // The nodes outside that a record depends on are the bits of its mask. If the bits run out, it has no mask.
    std::vector<const autograd::Node*> nodes;
    const auto mask_of_edge = [&](const autograd::Edge& edge) -> std::optional<uint64_t> {
      const size_t bit = std::find(nodes.begin(), nodes.end(), edge.function.get()) - nodes.begin();
      if (bit == kMostNodes) return std::nullopt;
      if (bit == nodes.size()) nodes.push_back(edge.function.get());
      return uint64_t(1) << bit;
    };
    std::vector<std::optional<uint64_t>> masks(records_.size());
    std::vector<int> group_of(records_.size());
    std::map<uint64_t, int> latest;  // by mask
    std::vector<Group> groups;
    for (const int at : needed) {
      const auto& sources = records_[at].sources;
      std::optional<uint64_t>& mask = masks[at] = 0;
      for (const int source : sources) {
        const auto more = source >= 0 ? masks[values_[source].record] : mask_of_edge(edges_[~source].edge());
        mask = mask && more ? std::optional(*mask | *more) : std::nullopt;
      }
      int group = mask && latest.contains(*mask) ? latest[*mask] : kNone;
      const auto is_shown_result = [&](int source) {
        return source >= 0 && values_[source].is_shown() && group_of[values_[source].record] == group;
      };
      if (group == kNone || std::any_of(sources.begin(), sources.end(), is_shown_result)) {
        group = groups.size();
        groups.push_back({mask ? std::popcount(*mask) : kMostNodes + 1, {}});
        if (mask) latest[*mask] = group;
      }
      groups[group_of[at] = group].records.push_back(at);
      for (const int source : sources) {
        if (source >= 0) {
          values_[source].is_exported |= group_of[values_[source].record] != group;
        } else if (std::exchange(edges_[~source].last_user, group) != group) {
          ++edges_[~source].users;
        }
      }
    }
    return groups;
  }

  autograd::Edge edge_to(Outside& outside) {
    if (outside.users <= kMostPlainUsers || !outside.edge().is_valid()) return outside.edge();
    if (!outside.sum) {
      outside.sum = new_node<GradientSum>();
      outside.sum->set_next_edges({outside.edge()});
      outside.sum->add_input_metadata(outside.tensor);
    }
    return {outside.sum, 0};
  }

  RepeatBackward::Receiver receiver_of(int source) const {
    if (source < 0) return {.sum = static_cast<GradientSum*>(edges_[~source].sum.get())};
    const Taped& value = values_[source];
    if (value.is_shown()) return {};
    return {.node = static_cast<RepeatBackward*>(value.edge.function.get()), .value = value.in_node};
  }

  void make_node(const Group& group) {
    const NodePointer pointer = new_node<RepeatBackward>();
    auto& node = static_cast<RepeatBackward&>(*pointer);
    autograd::edge_list edges;
    std::unordered_map<int, int> edge_of_source;
    node.records.reserve(group.records.size());
    for (const int at : group.records) {
      Record& record = node.records.emplace_back(std::move(records_[at]));
      for (int& source : record.sources) {
        if (source >= 0 && values_[source].record >= group.records[0] &&
            std::binary_search(group.records.begin(), group.records.end(), values_[source].record)) {
          source = values_[source].in_node;
          continue;
        }
        const auto [found, is_new] = edge_of_source.try_emplace(source, edges.size());
        if (is_new) {
          edges.push_back(source >= 0 ? values_[source].edge : edge_to(edges_[~source]));
          node.receivers.push_back(receiver_of(source));
        }
        source = ~found->second;
      }
      const int first = std::exchange(record.first_output, node.value_count);
      for (Taped& output : std::span(&values_[first], record.derivative->outputs.size())) {
        output.in_node = node.value_count++;
        if (!output.is_exported && !output.is_shown()) continue;
        output.edge = {pointer, node.add_input_metadata(output.value.made()->tensor)};
        node.exported.push_back(output.in_node);
      }
    }
    node.set_next_edges(std::move(edges));
  }

  std::vector<Record> records_;
  std::vector<Taped> values_;
  std::vector<Outside> edges_;
  std::unordered_map<autograd::Edge, int> edge_numbers_;
  NodePointer waiting_;
  int generation_ = 0;
};

}  // namespace fastexec::repeat
