// The windows of a pooling kernel. pooling.cpp says what its operands and ints are.

#pragma once

#include <algorithm>
#include <optional>

#include "arch/vector.h"

namespace fastexec::pooling {

enum class Pool { kMax, kMean, kMeanBackward };

// The rows, or the columns, that one result covers.
struct Reach {
  Index begin, end, step, divisor;
};

struct Windows {
  std::vector<Reach> rows, columns;
  Index divisor;  // 0 if each window has its own

  // Returns nothing if a window has no pixel.
  static std::optional<Windows> of(const Request& request, const Layout& image, const Layout& pooled) {
    Windows found{{}, {}, request.ints[9]};
    for (const int axis : {0, 1}) {
      const int dim = image.rank - 2 + axis;
      std::vector<Reach>& reaches = axis ? found.columns : found.rows;
      if (!find(request.ints + 4 * axis, image.sizes[dim], pooled.sizes[dim], request.ints[8], reaches)) return {};
    }
    return found;
  }

  Index divisor_of(const Reach& row, const Reach& column) const {
    return divisor ? divisor : row.divisor * column.divisor;
  }

 private:
  static bool find(const Index* ints, Index length, Index results, bool counts_padding, std::vector<Reach>& found) {
    const Index size = ints[0], stride = ints[1], padding = ints[2], step = ints[3];
    if (size < 0 || stride < 1 || padding < 0 || step < 1 || (size | stride | padding | step) >> 24) return false;
    found.reserve(results);
    for (Index at = 0; at < results; ++at) {
      const Index first = size ? at * stride - padding : at * length / results;
      const Index last = size ? first + (size - 1) * step + 1 : ceil_div((at + 1) * length, results);
      const Index begin = first < 0 ? first + round_up(-first, step) : first, end = std::min(last, length);
      if (begin >= end) return false;
      found.push_back({begin, end, step, counts_padding ? std::min(last, length + padding) - first : end - begin});
    }
    return true;
  }
};

// Returns null unless all operands are images whose channels are contiguous and fill a vector, in float32.
std::unique_ptr<Kernel> in_channels_last(const Request& request, Pool pool);

}  // namespace fastexec::pooling
