#include "chain/program.h"

#include <algorithm>

namespace fastexec::chain {
namespace {

constexpr Index kLongestChain = 48;  // bounds the stack where the compiler makes no tail calls

bool is_dtype(Index number) { return number >= 0 && number <= static_cast<Index>(DType::kUInt8); }

bool same(const Place& a, const Place& b) { return a.base == b.base && a.offset == b.offset; }

Primitive find(Index name, DType out, DType in) {
  if (name == named("copy")) return find_conversion(out, in);
  const Primitive arithmetic = find_arithmetic(name, in);
  return arithmetic.run ? arithmetic : find_function(name, in);
}

}  // namespace

bool Program::decode(const Request& request, Index numel) {
  uses.resize(request.operand_count);
  drafts_.reserve(request.int_count / 7);
  for (const Index *next = request.ints, *end = next + request.int_count; next != end;) {
    if (end - next < 3 || !is_dtype(next[1]) || !is_dtype(next[2])) return false;
    Draft& draft = drafts_.emplace_back();
    const Primitive& primitive = draft.primitive = find(next[0], DType(next[1]), DType(next[2]));
    if (!primitive.run || primitive.out != DType(next[1]) || end - next < 5 + 2 * primitive.arity) return false;
    for (int which = 0; which < primitive.arity; ++which) {
      if (!decode_place(request, next + 5 + 2 * which, primitive.in[which], false, numel, draft.in[which]))
        return false;
    }
    if (!decode_place(request, next + 3, primitive.out, true, numel, draft.out)) return false;
    unit = std::max<Index>(unit, primitive.lanes);
    cost += primitive.cost;
    next += 5 + 2 * primitive.arity;
  }
  return !drafts_.empty();
}

bool Program::decode_place(const Request& request, const Index* pair, DType dtype, bool writes, Index numel,
                           Place& place) {
  const Index kind = pair[0], index = pair[1];
  widest = std::max(widest, size_of(dtype));
  if (kind == Index(Kind::kOperand)) {
    if (index < 0 || index >= request.operand_count || request.operands[index].dtype != dtype) return false;
    uses[index].read |= !writes && !uses[index].written;
    uses[index].written |= writes;
    place = {int32_t(kFirstOperandEntry + index), 0, -1};
    return true;
  }
  if (kind == Index(Kind::kRegister)) {
    if (index < 0 || index >= request.int_count) return false;
    registers = std::max(registers, index + 1);
    place = {kRegistersEntry, int32_t(index), -1};
    return true;
  }
  const bool is_float = kind == Index(Kind::kFloat);
  if (writes || (is_float ? index < 0 || index >= request.float_count : kind != Index(Kind::kInteger))) return false;
  place = {kConstantsEntry, int32_t(constants_.size() * sizeof(Line)), 0};
  if (is_float) {
    add_constant(request.floats + index, DType::kFloat64, dtype, numel);
  } else {
    add_constant(&index, DType::kInt64, dtype, numel);
  }
  return true;
}

void Program::add_constant(const void* number, DType from, DType to, Index numel) {
  Line lines[2]{};
  std::memcpy(lines, number, 8);
  for (const DType dtype : {to == DType::kBFloat16 || to == DType::kFloat16 ? DType::kFloat32 : to, to}) {
    if (dtype == from) continue;
    char* const frame[] = {lines[0].bytes};
    find_conversion(dtype, from).run(Step{}, frame, 1);  // in place
    from = dtype;
  }
  const Index size = size_of(to), strides[2]{};
  find_gather(size, strides, 1)(lines[1].bytes, lines[0].bytes, strides, 1, 1);
  constants_.insert(constants_.end(), ceil_div(std::min(numel * size, kUniformBytes), kVectorBytes), lines[1]);
}

void Program::find_stores() {
  std::vector<char> live(uses.size() + registers);
  std::fill_n(live.begin(), uses.size(), true);
  const auto is_live = [&](const Place& place) -> char& {
    return live[place.base == kRegistersEntry ? uses.size() + place.offset : place.base - kFirstOperandEntry];
  };
  for (Index at = length() - 1; at > 0; --at) {
    const Draft& draft = drafts_[at];
    const Place& previous = drafts_[at - 1].out;
    const Place* const end = draft.in + draft.primitive.arity;
    is_live(draft.out) = false;
    drafts_[at - 1].must_store =
        is_live(previous) || std::count_if(draft.in, end, [&](const Place& in) { return same(in, previous); }) != 1;
    for (const Place* in = draft.in; in != end; ++in) {
      if (in->base != kConstantsEntry) is_live(*in) = true;
    }
  }
}

void Program::add_chain(const Draft* first, const Draft* end) {
  const ChainParts parts = chain_parts(first->primitive.out);
  steps_.push_back({parts.run, {}, {}, links_.data() + links_.size()});
  for (const Draft* draft = first; draft != end; ++draft) {
    int held = draft == first ? -1 : draft->primitive.arity - 1;
    while (held >= 0 && !same(draft->in[held], draft[-1].out)) --held;
    if (held < 0) links_.push_back({parts.load, {draft->in[held = 0]}});
    links_.push_back({draft->primitive.links[held], {draft->in[0], draft->in[1], draft->in[2]}});
    if (draft + 1 == end || draft->must_store) {
      links_.push_back({draft + 1 == end ? parts.last_store : parts.store, {draft->out}});
    }
  }
}

void Program::assemble(Index register_bytes) {
  if (length() > 1) {
    find_stores();
    links_.reserve(3 * length());  // steps point into it
  }
  for (Draft& draft : drafts_) {
    for (Place* place : {&draft.out, draft.in, draft.in + 1, draft.in + 2}) {
      if (place->base == kRegistersEntry) place->offset *= register_bytes;
      if (place->base >= kFirstOperandEntry && uses[place->base - kFirstOperandEntry].uniform) place->mask = 0;
    }
  }
  steps_.reserve(length());
  for (const Draft *first = drafts_.data(), *last = first + length(), *end; first != last; first = end) {
    const auto joins = [&](const Draft* draft) {
      return draft->primitive.links[0] && draft->primitive.out == first->primitive.out;
    };
    end = first + 1;
    while (joins(first) && end != last && end - first < kLongestChain && joins(end)) ++end;
    if (end - first > 1) {
      add_chain(first, end);
    } else {
      steps_.push_back({first->primitive.run, first->out, {first->in[0], first->in[1], first->in[2]}, nullptr});
    }
  }
  drafts_ = decltype(drafts_){};
}

}  // namespace fastexec::chain
