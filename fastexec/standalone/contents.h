// What an exported file holds, read and checked: its inputs and outputs, its variants, and its state.

#pragma once

#include "core/loader.h"
#include "fastexec.h"
#include "file.h"

namespace fastexec {

using FindKernel = decltype(&fastexec_find_kernel);

// An input or an output.
struct Port {
  std::string name;
  DType dtype;
  std::vector<Index> sizes;          // each may be FASTEXEC_FREE_SIZE
  std::vector<std::string> symbols;  // the names of the free sizes, by dimension
  bool is_written = false;

  // From [name, dtype, sizes], where a free size is a name.
  explicit Port(Json row) : name(row[0].text()), dtype(known_dtype(row[1].text())) {
    require(row[2].size() <= FASTEXEC_MAX_RANK, "an input or an output has too many dimensions");
    for (const Json size : row[2].items()) {
      require(size.is_text() || size.integer() >= 0, "a size is negative");
      sizes.push_back(size.is_text() ? FASTEXEC_FREE_SIZE : size.integer());
      symbols.emplace_back(size.is_text() ? size.text() : "");
    }
  }

  std::string type() const {
    std::string text = std::string(kDTypeNames[int(dtype)]) + "[";
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      text += (dim ? ", " : "") + (sizes[dim] < 0 ? symbols[dim] : std::to_string(sizes[dim]));
    }
    return text + "]";
  }

  static DType known_dtype(std::string_view name) {
    const std::optional<DType> dtype = dtype_named(name);
    require(dtype.has_value(), "the dtype ", name, " is unknown");
    return *dtype;
  }
};

// One trace of the function. It serves the sizes that meet its conditions, along one path through the branches on data.
struct Variant {
  struct Note {
    std::string kernel, failure;  // what to say if the kernel refuses its data
  };

  Program program;                       // its inputs are the file's, and then `tensors`
  std::vector<std::span<char>> tensors;  // weights and state
  std::vector<bool> is_state;            // by tensor
  std::vector<bool> path;                // the outcome of each branch
  std::vector<std::string> refusals;     // for each branch, why its other side has no variant
  std::string conditions;                // in words
  std::vector<Note> notes;               // by instruction
};

class VariantLoader final : public Loader<Json> {
 public:
  VariantLoader(Program& program, FindKernel find_kernel, bool has_torch)
      : Loader(program), find_kernel_(find_kernel), has_torch_(has_torch) {}

 private:
  Prepare find_kernel(const std::string& name) override {
    if (const Prepare found = find_kernel_(name.c_str())) return found;
    throw BadFile("needs the kernel \"" + name + "\", which this fastexec does not have. Upgrade fastexec");
  }

  ElementType element_type(std::string_view name) override {
    // Only torch's operators take these.
    if (name == "complex64") return {std::nullopt, 8};
    if (name == "complex128") return {std::nullopt, 16};
    const DType dtype = Port::known_dtype(name);
    return {dtype, int(size_of(dtype))};
  }

  std::span<char> constant(Json) override { refuse("a constant is not among the file's tensors"); }

  // Python makes the call, from the same row.
  int add_operator(Json row, std::vector<WindowId>& operands) override {
    if (!has_torch_) {
      throw BadFile("needs torch for the operator " + std::string(row[1].text()) + ", so only Python can run it");
    }
    for (const Json argument : row[3].items()) add_operands(argument, operands);
    return 0;
  }

  void add_operands(Json argument, std::vector<WindowId>& operands) {
    const std::string_view kind = argument[0].text();
    if (kind == "tensor") operands.push_back(window(argument[1]));
    if (kind == "number") operands.push_back(number(argument[1]));
    if (kind == "int") size(argument[1]);
    if (kind == "wrapped") add_operands(argument[1], operands);
    if (kind != "list") return;
    for (const Json item : argument[2].items()) add_operands(item, operands);
  }

  FindKernel find_kernel_;
  bool has_torch_;
};

class Contents {
 public:
  File file;
  std::vector<Port> inputs, outputs;
  std::vector<Variant> variants;

  Contents(File read, FindKernel find_kernel, bool has_torch) : file(std::move(read)) {
    const std::span<char> text = file.tensor("fastexec.programs");
    if (text.size() > kLargestPrograms) throw BadFile("is too large: its programs are over the limit of 64 MB");
    const JsonDocument document({text.data(), text.size()});
    for (const Json row : document.root()["inputs"].items()) inputs.emplace_back(row);
    for (const Json row : document.root()["outputs"].items()) outputs.emplace_back(row);
    const Json rows = document.root()["variants"];
    require(rows.size() >= 1 && rows.size() <= kMostVariants, "it has no variant, or too many");
    for (const Json row : rows.items()) {
      Variant& variant = variants.emplace_back();
      VariantLoader(variant.program, find_kernel, has_torch).load(row["program"]);
      add_path(variant, row);
      add_instructions(variant, row["program"]["instructions"]);
      add_inputs(variant, row["tensors"]);
      check_outputs(variant.program);
    }
    give_state_its_own_memory();
  }

  void reset() {
    for (auto& [initial, copy] : state_) std::memcpy(copy.data(), initial.first, initial.second);
  }

  // What it holds, apart from the tensors of a call.
  Index bytes() const {
    Index total = file.bytes().size();
    for (const auto& [initial, copy] : state_) total += copy.size();
    return total;
  }

 private:
  static constexpr size_t kMostVariants = 1024, kMostWindowDimensions = 16;

  static void add_path(Variant& variant, Json row) {
    variant.conditions = row["conditions"].text();
    for (const Json branch : row["branches"].items()) {
      variant.path.push_back(branch[0].boolean());
      variant.refusals.emplace_back(branch[1].text());
    }
  }

  static void add_instructions(Variant& variant, Json rows) {
    Program& program = variant.program;
    require(program.undos.empty() && program.commit == kNone, "an instruction is only for jitted functions");
    for (const Window& window : program.windows) {
      require(window.sizes.size() <= kMostWindowDimensions, "a window has too many dimensions");
    }
    variant.notes.resize(program.instructions.size());
    for (size_t at = 0; at < program.instructions.size(); ++at) {
      auto& what = program.instructions[at].what;
      if (auto* call = std::get_if<KernelCall>(&what)) {
        variant.notes[at] = {std::string(rows[at][1].text()), std::string(rows[at][7].text())};
        // The planner then leaves it to us to say which kernel does not take its sizes.
        if (!call->otherwise) call->otherwise = AtenCall{kNone, {}, {}};
      } else if (const auto* check = std::get_if<Check>(&what)) {
        const bool is_branch = check->label >= 0 && check->label < std::ssize(variant.path);
        require(is_branch && check->expected == variant.path[check->label], "a check is not on its path");
      }
    }
  }

  void add_inputs(Variant& variant, Json names) {
    const Program& program = variant.program;
    require(program.inputs.size() == inputs.size() + names.size(), "a program has other inputs than the file");
    for (const Json name : names.items()) variant.tensors.push_back(file.tensor(name.text()));
    for (size_t at = 0; at < program.inputs.size(); ++at) {
      const Window& window = program.windows[program.inputs[at]];
      const Buffer& buffer = program.buffers[window.buffer];
      require(!window.is_number && buffer.input == int(at), "an input is a number, or shares its buffer");
      if (at >= inputs.size()) continue;
      require(has_type(window, inputs[at]), "a program has other inputs than the file");
      inputs[at].is_written |= buffer.is_written;
    }
  }

  void check_outputs(const Program& program) const {
    require(program.outputs.size() == outputs.size(), "a program has other outputs than the file");
    for (size_t at = 0; at < outputs.size(); ++at) {
      require(has_type(program.windows[program.outputs[at]], outputs[at]), "a program has other outputs than the file");
    }
  }

  static bool has_type(const Window& window, const Port& port) {
    return window.type.dtype == port.dtype && window.sizes.size() == port.sizes.size() && !window.is_lazy();
  }

  // A tensor that any variant writes to is state. The file's bytes stay as they are, for `reset` and for saving.
  void give_state_its_own_memory() {
    Index total = 0;
    for (const Variant& variant : variants) {
      for (size_t at = 0; at < variant.tensors.size(); ++at) {
        const Program& program = variant.program;
        if (!program.buffers[program.windows[program.inputs[inputs.size() + at]].buffer].is_written) continue;
        const std::span<char> tensor = variant.tensors[at];
        const auto [found, is_new] = state_.try_emplace({tensor.data(), tensor.size()});
        if (!is_new) continue;
        require((total += tensor.size()) <= std::ssize(file.bytes()), "its tensors overlap");
        found->second = Memory(tensor.size());
      }
    }
    for (Variant& variant : variants) {
      for (std::span<char>& tensor : variant.tensors) {
        const auto found = state_.find({tensor.data(), tensor.size()});
        variant.is_state.push_back(found != state_.end());
        if (found != state_.end()) tensor = {found->second.data(), tensor.size()};
      }
    }
    reset();
  }

  std::map<std::pair<char*, size_t>, Memory> state_;  // by its address and size in the file
};

}  // namespace fastexec
