// The parts of the chain kernel, which interprets a list of elementwise steps on one tile of its operands at a time.

#pragma once

#include <string_view>

#include "arch/vector.h"

namespace fastexec::chain {

// A step's name, read as a number in base 36, as Python's int() reads it.
consteval Index named(std::string_view name) {
  Index number = 0;
  for (const char letter : name) {
    if (letter != '_') number = number * 36 + (letter <= '9' ? letter - '0' : letter - 'a' + 10);
  }
  return number;
}

// The addresses that belong to one tile: of the registers, of the constants, then of each operand's elements.
using Frame = char* const*;

// Where the elements of a tile lie, one after another, padded to whole vectors.
struct Place {
  int32_t base, offset;
  int32_t mask;  // for the index of an element: zero if all are the same, and only the first vectors are there

  FASTEXEC_INLINE char* start(Frame frame) const { return frame[base] + offset; }
};

// A chain of cheap steps hands its latest result on in this many of the processor's registers.
constexpr int kChainWidths[] = {8, 2, 1};
using LinkCode = void (*const[std::size(kChainWidths)])();

struct Link {
  const LinkCode* code;  // ends by jumping to the next link's
  Place places[3];
};

struct Step;
// Returns false for data that only ATen can answer for.
using Run = bool (*)(const Step& step, Frame frame, Index count);

struct Step {
  Run run;
  Place out, in[3];
  const Link* links;  // if it is a chain
};

// What a step does, for one dtype.
struct Primitive {
  Run run = nullptr;
  int arity = 0;
  DType out{}, in[3]{};
  int lanes = 1;  // that it takes at once
  int cost = 1;
  const LinkCode* links[3]{};  // by the operand that the chain holds
};

// Each returns a primitive with no `run` for a name or a dtype that it does not know.
Primitive find_arithmetic(Index name, DType dtype);
Primitive find_function(Index name, DType dtype);
Primitive find_conversion(DType to, DType from);

// The links that are no steps.
struct ChainParts {
  Run run;
  const LinkCode *load, *store, *last_store;
};
ChainParts chain_parts(DType dtype);

// Copies `rows` of `width` elements between an operand, whose strides count bytes, and a register.
using Move = void (*)(char* packed, char* strided, const Index* strides, Index width, Index rows);
// A gather may write up to a vector more than it is asked for.
Move find_gather(Index element_bytes, const Index* strides, Index numel);
Move find_scatter(Index element_bytes, const Index* strides, Index numel);

}  // namespace fastexec::chain
