// The operands of products, where a block's threads share them.
#pragma once

#include "cuda/products/elements.cuh"

namespace jf::tiles {

JF_DEVICE int rounded_up(int count, int unit) { return (count + unit - 1) & -unit; }

// A quad writes 64 bytes of a line. The next quad has the line whose banks follow on those.
template <class Format>
JF_DEVICE int line_of_quad(int quad) {
  return Format::kTensorCores ? quad : quad / 8 * 8 + quad % 2 * 4 + quad % 8 / 2;
}

// For tensor cores, a panel is made of patches of 32 rows and 32 columns, so that no place in it
// depends on its width. Each line of a patch has its four runs in an order of its own, which puts
// those of eight lines in different banks. A block copies a patch with one run for each thread.
constexpr int kPatch = 32;

JF_DEVICE constexpr int place_in_patch(unsigned line, unsigned at) {
  return line % kPatch * kPatch + (at % kPatch ^ line / 2 % 4 * 8);
}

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
  static constexpr int kRun = Format::kRun;
  static constexpr bool kTransposed = kAcross && Format::kTensorCores;  // as in its tensor
  static constexpr int kPatchesDown = (kRowUnit == kKeys ? kKeys : kQueries) / kPatch;

  Element* data;
  int stride;
  i64 first_row, first_column;
  int rows, columns;

  JF_DEVICE static constexpr int place(unsigned row, unsigned column) {
    return (column / kPatch * kPatchesDown + row / kPatch) * kPatch * kPatch +
           (kTransposed ? place_in_patch(column, row) : place_in_patch(row, column));
  }

  JF_DEVICE Element& own(int row, int column) const {
    if constexpr (Format::kTensorCores) return data[place(row, column)];
    return data[i64(row) * stride + column];
  }

  JF_DEVICE Panel from_column(int column) const {
    return {&own(0, column), stride, first_row, first_column + column, rows, columns - column};
  }

  // For all threads of the block. The copy may go on until `Format::wait_for_copies`.
  JF_DEVICE void fetch(const Source& from) const {
    if constexpr (Format::kTensorCores) {
      from.is_packed ? copy_patches(from.matrix) : copy_elements(from.matrix);
    } else if (columns) {
      copy_apart(*this, from.matrix, from.is_packed);
    }
  }

  // For a quad: one row that is looked up, which is the first of its matrix.
  JF_DEVICE void fetch(i64 row, const Matrix& from) const {
    static_assert(!kAcross);
    const int line = int(row - first_row);
    const u64 start = from.position(0, first_column);
    if (can_copy<Format>(from, start, 0, 1, columns)) {
      const Element* const source = reinterpret_cast<const Element*>(from.data) + start;
      JF_ROLLED for (int at = lane_in_quad() * kRun; at < columns; at += 4 * kRun)
          Format::copy(&own(line, at), source + at, true);
    } else {
      JF_ROLLED for (int at = lane_in_quad(); at < columns; at += 4) own(line, at) =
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

  JF_DEVICE int all_rows() const { return rounded_up(opaque(rows), kRowUnit); }
  JF_DEVICE int all_columns() const { return rounded_up(columns, Format::kColumnUnit); }

 private:
  JF_DEVICE static Element read(const Matrix& from, u64 position) {
    using Real = typename Format::Real;
    return Element(position < u64(from.size) ? read_float<Real>(from.data, from.dtype, position)
                                             : 0);
  }

  JF_DEVICE void copy_patches(const Matrix& from) const {
    constexpr int kTogether = 4;
    constexpr unsigned kBytes = sizeof(Element);
    const unsigned down = kAcross ? 1 : unsigned(from.down);
    const unsigned along = kAcross ? unsigned(from.along) : 1;
    const unsigned thread = opaque(threadIdx.x), line = thread / 4, run = thread % 4 * kRun;
    const int row = kAcross ? run : line, column = kAcross ? line : run;
    const u64 start =
        from.origin + (u64(first_row) + row) * down + (u64(first_column) + column) * along;
    JF_EACH(part, kPatchesDown) {
      if (part > 0 && part * kPatch >= rows) break;
      uintptr_t source = uintptr_t(from.data) + (start + u64(part * kPatch) * down) * kBytes;
      Element* target = data + place(row, column) + place(part * kPatch, 0);
      const int unwanted = part * kPatch + row < rows ? column : INT32_MAX;
      const auto copy_some = [&](int left) JF_LAMBDA {
        JF_EACH(k, kTogether) {
          const auto* const own =
              reinterpret_cast<const Element*>(source + u64(k * kPatch * kBytes) * along);
          if (k * kPatch < left)
            Format::copy(target + place(0, k * kPatch), own, unwanted < left - k * kPatch);
        }
      };
      copy_some(columns);  // as most rows are no wider, these take no loop
      JF_ROLLED for (int left = columns; (left -= kTogether * kPatch) > 0;) {
        source += u64(kTogether * kPatch * kBytes) * along, target += place(0, kTogether * kPatch);
        copy_some(left);
      }
    }
  }

  JF_APART static void copy_apart(Panel panel, Matrix from, bool is_packed) {
    is_packed ? panel.copy_lines(from) : panel.copy_elements(from);
  }

  JF_DEVICE void copy_lines(const Matrix& from) const {
    const Element* const start =
        reinterpret_cast<const Element*>(from.data) + from.position(first_row, first_column);
    JF_ROLLED for (int row = line_of_quad<Format>(threadIdx.x / 4); row < all_rows();
                   row += kTileThreads / 4) {
      const Element* const source = start + (row < rows ? row : 0) * from.down;
#pragma unroll 4
      for (int at = lane_in_quad() * kRun; at < columns; at += 4 * kRun)
        Format::copy(&own(row, at), source + at, row < rows);
    }
  }

  JF_DEVICE void copy_elements(const Matrix& from) const {
    const u64 start = from.position(first_row, first_column);
    const u64 next_line = kAcross ? from.along : from.down, next = kAcross ? from.down : from.along;
    const int lines = kAcross ? columns : rows, length = kAcross ? rows : columns;
    const int all_lines = kAcross ? all_columns() : all_rows();
    const int whole_length = kAcross ? all_rows() : all_columns();
    const unsigned thread = opaque(threadIdx.x);
    JF_ROLLED for (int line = thread / kWarp; line < all_lines; line += kTileWarps) {
      JF_ROLLED for (int at = thread % kWarp; at < whole_length; at += kWarp) {
        const bool is_wanted = line < lines && at < length;
        (kAcross ? own(at, line) : own(line, at)) =
            is_wanted ? read(from, start + line * next_line + at * next) : Element(0.0f);
      }
    }
  }
};

}  // namespace jf::tiles
