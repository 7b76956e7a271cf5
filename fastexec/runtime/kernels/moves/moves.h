// Copies between layouts of one dtype.

#pragma once

#include "arch/vector.h"
#include "common/nest.h"

namespace fastexec {

// For one to two times the size of a Piece.
template <typename Piece>
FASTEXEC_INLINE void copy_both_ends(char* to, const char* from, Index bytes) {
  write(to, read<Piece>(from));
  write(to + bytes - sizeof(Piece), read<Piece>(from + bytes - sizeof(Piece)));
}

// A short copy costs less than the call of memcpy.
FASTEXEC_INLINE void copy_bytes(char* to, const char* from, Index bytes) {
  if (bytes >= kVectorBytes && bytes <= 512) {
    for (Index at = 0; at < bytes - kVectorBytes; at += kVectorBytes) write(to + at, read<Vec<char>>(from + at));
    write(to + bytes - kVectorBytes, read<Vec<char>>(from + bytes - kVectorBytes));
  } else if (bytes < 4 || bytes > 64) {
    std::memcpy(to, from, bytes);
  } else if (bytes <= 8) {
    copy_both_ends<uint32_t>(to, from, bytes);
  } else if (bytes <= 16) {
    copy_both_ends<uint64_t>(to, from, bytes);
  } else if (bytes <= 32) {
    copy_both_ends<Vec<char, 16>>(to, from, bytes);
  } else {
    copy_both_ends<Vec<char, 32>>(to, from, bytes);
  }
}

// Calls visit(copy), where copy(to, from) copies `bytes`, so that a loop in `visit` is compiled for the usual sizes.
template <typename Visit>
FASTEXEC_INLINE void with_copier(Index bytes, Visit visit) {
  if (bytes == 4) return visit([](char* to, const char* from) { std::memcpy(to, from, 4); });
  if (bytes == 8) return visit([](char* to, const char* from) { std::memcpy(to, from, 8); });
  if (bytes == 2) return visit([](char* to, const char* from) { std::memcpy(to, from, 2); });
  if (bytes == 1) return visit([](char* to, const char* from) { *to = *from; });
  if (bytes > 8 && bytes <= 16)
    return visit([bytes](char* to, const char* from) { copy_both_ends<uint64_t>(to, from, bytes); });
  visit([bytes](char* to, const char* from) { copy_bytes(to, from, bytes); });
}

struct Move {
  Nest<2> blocks;  // the target's strides, then the source's
  Index bytes;     // of each block

  Move() = default;
  Move(const Layout& to, const Layout& from);  // of the source's sizes

  void run(char* to, const char* from, Index begin, Index end) const;
  void run(char* to, const char* from) const {
    blocks.count == 1 ? copy_bytes(to, from, bytes) : run(to, from, 0, blocks.count);
  }
};

}  // namespace fastexec
