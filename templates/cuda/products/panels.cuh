// The operands of products, where a block's threads share them.
#pragma once

#include "cuda/products/elements.cuh"

namespace jf::tiles {

JF_DEVICE int rounded_up(int count, int unit) { return (count + unit - 1) & -unit; }

// A quad writes 64 bytes of a line. The next quad has the line whose banks follow on those.
JF_DEVICE int line_of_quad(int quad) { return quad / 8 * 8 + quad % 2 * 4 + quad % 8 / 2; }

// Whether some lines of a tensor lie within it, and can be copied 16 bytes at a time.
template <class Format>
JF_DEVICE bool can_copy(const Matrix& from, u64 start, u64 next_line, u64 lines, u64 length) {
  const u64 size = from.size;
  return from.dtype == dtype_of<typename Format::Element>() && uintptr_t(from.data) % 16 == 0 &&
         (start | next_line | length) % Format::kRun == 0 &&
         (next_line | lines | length) >> 31 == 0 && start < size &&
         (lines - 1) * next_line + length <= size - start;
}

// The part of a matrix that a tile's panels come from. It is tested once for all of them.
struct Source {
  Matrix matrix;
  bool is_packed;
};

// With kAcross, the tensor has each column's elements side by side.
template <class Format, bool kAcross>
JF_DEVICE Source source(const Matrix& from, Range rows, Range columns) {
  const u64 start = from.position(rows.start, columns.start);
  const bool is_packed =
      kAcross ? Format::kTensorCores && from.down == 1 &&
                    can_copy<Format>(from, start, from.along, columns.length(), rows.length())
              : from.along == 1 &&
                    can_copy<Format>(from, start, from.down, rows.length(), columns.length());
  return {from, is_packed};
}

// Some rows and columns of a matrix, with zeros after them up to whole operands of the format.
// There are kRowUnit rows in one of those.
template <class Format, int kRowUnit, bool kAcross>
struct Panel {
  using Element = typename Format::Element;
  using Index = std::conditional_t<Format::kTensorCores, int, i64>;
  static constexpr int kRun = Format::kRun;
  static constexpr bool kTransposed = kAcross && Format::kTensorCores;  // as in its tensor

  Element* data;
  int stride;
  i64 first_row, first_column;
  int rows, columns;

  JF_DEVICE Element& own(int row, int column) const {
    return data[kTransposed ? Index(column) * stride + row : Index(row) * stride + column];
  }

  JF_DEVICE Panel from_column(int column) const {
    return {&own(0, column), stride, first_row, first_column + column, rows, columns - column};
  }

  // For all threads of the block. The copy may go on until `Format::wait_for_copies`.
  JF_DEVICE void fetch(const Source& from) const {
    if (columns == 0) return;
    if constexpr (Format::kTensorCores) {
      copy(from);
    } else {
      copy_apart(*this, from);
    }
  }

  // For a quad: one row that is looked up, which is the first of its matrix.
  JF_DEVICE void fetch(i64 row, const Matrix& from) const {
    static_assert(!kAcross);
    Element* const target = &own(int(row - first_row), 0);
    const u64 start = from.position(0, first_column);
    if (can_copy<Format>(from, start, 0, 1, columns)) {
      const Element* const source = reinterpret_cast<const Element*>(from.data) + start;
      JF_ROLLED for (int at = lane_in_quad() * kRun; at < columns; at += 4 * kRun)
          Format::copy(target + at, source + at, true);
    } else {
      JF_ROLLED for (int at = lane_in_quad(); at < columns; at += 4) target[at] =
          read(from, start + at);
    }
  }

  // The zeros around rows that come one at a time: from that `fetch`, or from `put`.
  JF_DEVICE void pad() const {
    JF_ROLLED for (int row = threadIdx.x / 4; row < all_rows(); row += kTileThreads / 4) {
      JF_ROLLED for (int at = (row < rows ? columns : 0) + lane_in_quad(); at < all_columns();
                     at += 4) own(row, at) = Element(0.0f);
    }
  }

  JF_DEVICE void put(i64 row, int column, const Run<Format>& run, int count) const {
    static_assert(!kTransposed);
    Element* const to = &own(int(row - first_row), int(column - first_column));
    if (count == kRun) {
      *reinterpret_cast<uint4*>(to) = Format::packed(run);
    } else {
      JF_EACH(k, kRun) if (k < count) to[k] = Element(run[k]);
    }
  }

  JF_DEVICE int all_rows() const { return rounded_up(rows, kRowUnit); }
  JF_DEVICE int all_columns() const { return rounded_up(columns, Format::kColumnUnit); }

 private:
  JF_DEVICE static Element read(const Matrix& from, u64 position) {
    using Real = typename Format::Real;
    return Element(position < u64(from.size) ? read_float<Real>(from.data, from.dtype, position)
                                             : 0);
  }

  JF_APART static void copy_apart(Panel panel, Source from) { panel.copy(from); }

  JF_DEVICE void copy(const Source& whole) const {
    const Matrix& from = whole.matrix;
    const u64 start = from.position(first_row, first_column);
    const u64 next_line = kAcross ? from.along : from.down, next = kAcross ? from.down : from.along;
    const int lines = kAcross ? columns : rows, length = kAcross ? rows : columns;
    const int all_lines = kAcross ? all_columns() : all_rows();
    const int whole_length = kAcross ? all_rows() : all_columns();
    if (whole.is_packed) {
      const int own = lane_in_quad() * kRun;
      constexpr int kStep = 4 * kRun, kTurn = 4 * kStep;
      JF_ROLLED for (int line = line_of_quad(threadIdx.x / 4); line < all_lines;
                     line += kTileThreads / 4) {
        const Element* source = reinterpret_cast<const Element*>(from.data) + start + own;
        source += u64(line < lines ? line : 0) * unsigned(next_line);
        Element* target = data + Index(line) * stride + own;
        int wanted = (line < lines ? length : 0) - own;
        JF_ROLLED for (int left = whole_length - own; left > 0; left -= kTurn) {
          JF_EACH(k, kTurn / kStep) {
            if (k * kStep < left)
              Format::copy(target + k * kStep, source + k * kStep, k * kStep < wanted);
          }
          source += kTurn, target += kTurn, wanted -= kTurn;
        }
      }
      return;
    }
    JF_ROLLED for (int line = warp_in_block(); line < all_lines; line += kTileWarps) {
      JF_ROLLED for (int at = lane_index(); at < whole_length; at += kWarp) {
        const bool is_wanted = line < lines && at < length;
        (kAcross ? own(at, line) : own(line, at)) =
            is_wanted ? read(from, start + line * next_line + at * next) : Element(0.0f);
      }
    }
  }
};

}  // namespace jf::tiles
