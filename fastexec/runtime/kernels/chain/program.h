// The steps of a chain, decoded from a request.
//
// Its `ints` have, for each step: its name, the dtype of its result, that of its last operand, and then two numbers for
// its result and for each operand: a `Kind` and an index. passes/chains.py writes them.

#pragma once

#include <vector>

#include "chain/chain.h"

namespace fastexec::chain {

enum class Kind { kOperand, kRegister, kFloat, kInteger };  // the index of an integer is the number itself

// The entries of a frame.
constexpr int kRegistersEntry = 0, kConstantsEntry = 1, kFirstOperandEntry = 2;

// A value that is the same for all elements fills this much, which is what a chain reads at once.
constexpr Index kUniformBytes = kChainWidths[0] * kVectorBytes;

struct Use {
  bool read = false;  // before any step has written it
  bool written = false;
  bool uniform = false;  // within a tile
};

class Program {
 public:
  std::vector<Use> uses;  // of the request's operands
  Index registers = 0, widest = 1, cost = 0;
  Index unit = 1;  // steps round the count of elements up to a divisor of this power of two

  // Returns false if the request makes no sense.
  bool decode(const Request& request, Index numel);
  // Makes it ready to run, once `uses` says which operands are uniform.
  void assemble(Index register_bytes);

  Index length() const { return drafts_.size(); }

  // Starts a frame at the start of `scratch`. The operands' entries are left to the caller.
  FASTEXEC_INLINE char** frame_in(char* scratch, Index registers_offset) const {
    char** const frame = reinterpret_cast<char**>(scratch);
    frame[kRegistersEntry] = scratch + registers_offset;
    frame[kConstantsEntry] = const_cast<char*>(reinterpret_cast<const char*>(constants_.data()));
    return frame;
  }

  FASTEXEC_INLINE bool run(Frame frame, Index count) const {
    const Step *step = steps_.data(), *const last = &steps_.back();
    for (; step != last; ++step) {
      if (!step->run(*step, frame, count)) return false;
    }
    return last->run(*last, frame, count);
  }

 private:
  // Places have the index of a register where its offset will be.
  struct Draft {
    Primitive primitive;
    Place out, in[3];
    bool must_store = true;  // even if the next step gets the result from the chain
  };
  struct alignas(kVectorBytes) Line {
    char bytes[kVectorBytes];
  };

  bool decode_place(const Request& request, const Index* pair, DType dtype, bool writes, Index numel, Place& place);
  void add_constant(const void* number, DType from, DType to, Index numel);
  void find_stores();
  void add_chain(const Draft* first, const Draft* end);

  std::vector<Draft> drafts_;
  std::vector<Step> steps_;
  std::vector<Link> links_;
  std::vector<Line> constants_;
};

}  // namespace fastexec::chain
