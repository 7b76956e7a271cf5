// Packs filters: turns a few of them, of any strides, into vectors with a lane for each filter.

#pragma once

#include <numeric>

#include "arch/quads.h"
#include "channels_last/tiles.h"

namespace fastexec::channels_last {

class FilterPacker {
 public:
  FilterPacker() = default;

  // Row r of the result has the weight that is `sources[r]` elements into each filter.
  FilterPacker(const std::vector<Index>& sources, Index filter_stride) : filter_stride_(filter_stride) {
    std::vector<int32_t> rows(sources.size());
    std::iota(rows.begin(), rows.end(), 0);
    std::sort(rows.begin(), rows.end(), [&](int32_t a, int32_t b) { return sources[a] < sources[b]; });
    for (size_t begin = 0, end; begin < rows.size(); begin = end) {
      for (end = begin + 1; end < rows.size() && sources[rows[end]] == sources[rows[end - 1]] + 1;) ++end;
      for (size_t next = begin; next < end; next += end - begin < 4 ? 1 : 4) {
        if (end - begin < 4) {
          singles_.push_back({sources[rows[next]], rows[next]});
        } else {
          const size_t at = std::min(next, end - 4);
          fours_.push_back({sources[rows[at]], {rows[at], rows[at + 1], rows[at + 2], rows[at + 3]}});
        }
      }
    }
  }

  // Packs one vector's worth of the `count` filters that are left. Its rows are written `stride` floats apart.
  void pack(float* to, Index stride, const float* first, Index count) const {
    const float* filters[kWidth];
    FASTEXEC_UNROLL for (Index lane = 0; lane < kWidth; ++lane) {
      filters[lane] = first + std::min(lane, count - 1) * filter_stride_;
    }
    for (const Four& four : fours_) {
      Floats rows[4];
      FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
        rows[i] = products::gather_quads<float>([&](Index quad) { return filters[4 * quad + i] + four.source; });
      }
      products::transpose_quads(rows);
      FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) store(to + four.rows[i] * stride, rows[i]);
    }
    for (const Single single : singles_) {
      float* const row = to + single.row * stride;
      if (filter_stride_ == 1 && count >= kWidth) {
        store(row, load(first + single.source));
      } else {
        FASTEXEC_UNROLL for (Index lane = 0; lane < kWidth; ++lane) row[lane] =
            read<float>(filters[lane] + single.source);
      }
    }
  }

 private:
  // Four weights that are adjacent in each filter are moved together.
  struct Four {
    Index source;
    int32_t rows[4];
  };
  struct Single {
    Index source, row;
  };

  std::vector<Four> fours_;
  std::vector<Single> singles_;
  Index filter_stride_;
};

}  // namespace fastexec::channels_last
