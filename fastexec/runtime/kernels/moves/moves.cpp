// cat and flip.

#include "moves/moves.h"

#include <vector>

namespace fastexec {

Move::Move(const Layout& to, const Layout& from) : bytes(size_of(to.dtype)) {
  for (int dim = from.rank - 1; dim >= 0; --dim) {
    blocks.add(from.sizes[dim], {byte_stride(to, dim), byte_stride(from, dim)});
  }
  blocks.follow(0), blocks.join();
  if (blocks.count && blocks.axes[0].strides == Nest<2>::Offsets{bytes, bytes}) bytes *= blocks.remove_innermost();
}

void Move::run(char* to, const char* from, Index begin, Index end) const {
  blocks.runs(begin, end, [&](const auto& offsets, Index length) {
    with_copier(bytes, [&, steps = blocks.axes[0].strides](auto copy) {
      char* target = to + offsets[0];
      const char* source = from + offsets[1];
      for (; length; --length, target += steps[0], source += steps[1]) {
        copy(target, source);
      }
    });
  });
}

namespace {

// Copies each operand after the first into a part of the first.
struct Assembly : Kernel {
  struct Piece {
    Index to, from;  // where it starts
    Move move;

    Piece(Index to, const Layout& target, const Layout& source) : to(to), from(0), move(target, source) {}
  };
  std::vector<Piece> pieces;
  Team team;

  explicit Assembly(const Request& request) {
    pieces.reserve(request.operand_count - 1);
    work = request.operands[0].numel();
    team = Team(request, work >= 2 * kWorkForThreads);
  }

  bool run(char* const* data, char*) const noexcept override {
    char* const* source = data + 1;
    if (team.parts == 1) {
      for (const Piece& piece : pieces) piece.move.run(data[0] + piece.to, *source++ + piece.from);
      return true;
    }
    team.share(team.parts, [&](int part, Index, Index) {
      for (size_t k = 0; k < pieces.size(); ++k) {
        const Move& move = pieces[k].move;
        char *to = data[0] + pieces[k].to, *from = source[k] + pieces[k].from;
        const Index count = move.blocks.count == 1 ? move.bytes : move.blocks.count;
        const Index begin = count * part / team.parts, end = count * (part + 1) / team.parts;
        move.blocks.count == 1 ? copy_bytes(to + begin, from + begin, end - begin) : move.run(to, from, begin, end);
      }
    });
    return true;
  }
};

// Its int is the dimension.
std::unique_ptr<Kernel> prepare_cat(const Request& request) {
  if (request.operand_count < 1 || request.int_count != 1) return nullptr;
  const Layout& out = request.operands[0];
  const Index dim = request.ints[0];
  if (dim < 0 || dim >= out.rank) return nullptr;
  auto kernel = std::make_unique<Assembly>(request);
  Index done = 0;
  for (const Layout* in = &out + 1; in < &out + request.operand_count; done += in++->sizes[dim]) {
    if (in->dtype != out.dtype || in->rank != out.rank) return nullptr;
    for (int other = 0; other < out.rank; ++other) {
      if (other != dim && in->sizes[other] != out.sizes[other]) return nullptr;
    }
    kernel->pieces.emplace_back(done * byte_stride(out, dim), out, *in);
  }
  return done == out.sizes[dim] ? std::move(kernel) : nullptr;
}

// Its int has a bit for each dimension that is reversed.
std::unique_ptr<Kernel> prepare_flip(const Request& request) {
  if (request.operand_count != 2 || request.int_count != 1) return nullptr;
  const Layout& out = request.operands[0];
  Layout in = request.operands[1];
  if (in.dtype != out.dtype || !same_sizes(in, out)) return nullptr;
  Index start = 0;
  for (int dim = 0; dim < in.rank; ++dim) {
    if (request.ints[0] >> dim & 1) start += (in.sizes[dim] - 1) * byte_stride(in, dim), in.strides[dim] *= -1;
  }
  auto kernel = std::make_unique<Assembly>(request);
  kernel->pieces.emplace_back(0, out, in).from = start;
  const Move& move = kernel->pieces[0].move;
  const bool is_slower = move.blocks.count > 4096 && move.bytes <= 8;  // ATen reverses whole vectors
  return request.has_rival && is_slower ? nullptr : std::move(kernel);
}

const Registration kKernels[] = {{"cat", prepare_cat}, {"flip", prepare_flip}};

}  // namespace
}  // namespace fastexec
