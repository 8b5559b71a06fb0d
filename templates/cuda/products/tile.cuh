// What generated code asks of the threads that run one tile. layout.cuh has the terms.
//
// All that a tile holds for a query is written and read by that query's warp. So the block meets
// only in a sweep, whose keys its warps share.
#pragma once

#include "cuda/products/keys.cuh"
#include "cuda/products/reductions.cuh"
#include "cuda/products/scattered.cuh"
#include "cuda/products/tensor_cores.cuh"
#include "cuda/products/totals.cuh"

namespace jf::tiles {

// A sweep holds kColumns of each sum of rows, and is run again for any further ones.
template <int kColumns>
struct Columns {
  int width, first = 0;

  JF_DEVICE bool remains() const { return first == 0 || first < width; }
  JF_DEVICE void advance() { first += kColumns; }
  JF_DEVICE int count(i64 own_width) const { return max(min(int(own_width) - first, kColumns), 0); }
};

// A query's row, for the quad that has it.
template <class Format>
struct Line {
  i64 row;

  // Calls `to.put` with the values of its columns from `first` to `last`.
  template <class Writer, class Value>
  JF_DEVICE void write(const Writer& to, int first, int last, Value value) const {
    constexpr int kRun = Format::kRun;
    JF_ROLLED for (int number = lane_in_quad(); number * kRun < last - first; number += 4) {
      const int at = first + number * kRun;
      Run<Format> run{};
      if (at + kRun <= last) {
        JF_EACH(k, kRun) run[k] = value(at + k);
      } else {
        JF_ROLLED for (int own = 0; at + own < last; ++own) {
          const auto found = value(at + own);
          JF_EACH(k, kRun) run[k] = k == own ? found : run[k];
        }
      }
      to.put(row, at, run, min(last - at, kRun));
    }
  }

  template <class Use>
  JF_DEVICE void each(int first, int last, Use use) const {
    JF_ROLLED for (int at = first + lane_in_quad(); at < last; at += 4) use(at);
  }
};

// The rows of a tensor that a tile sums. With no sheet, it has only one value for each element.
template <class Format>
struct Totals {
  Lines<Format> lines;
  Sheet<Format> sheet;

  JF_DEVICE void put(i64 row, int column, const Run<Format>& run, int count) const {
    sheet.data ? sheet.put(row, column, run, count) : lines.put(row, column, run, count);
  }
};

// Of a tile that is cut. This is in shared memory, so that it takes no registers during a sweep.
struct Piece {
  int number, count, record;
};

template <class Format>
struct Tile {
  using Real = typename Format::Real;
  using Element = typename Format::Element;

  const Job& job;
  const Slot* slots;
  i64 bag, head, first;
  int count, own_count;  // its queries, and this warp's
  const Piece& piece;
  char* shared;

  JF_DEVICE i64 last() const { return first + opaque(count); }
  JF_DEVICE Range queries() const { return {first, last()}; }

  // Memory

  JF_DEVICE Numbers<Real, false> numbers(int slot) const { return {near<Real>(slot), first}; }
  JF_DEVICE Numbers<Real, true> numbers(int slot, const Block& block) const {
    return {near<Real>(slot, block.stage), block.first};
  }

  template <bool kAcross>
  JF_DEVICE Panel<Format, kRows, kAcross> rows(int slot, i64 width) const {
    return {near<Element>(slot), slots[slot].stride, first, 0, count, int(width)};
  }

  template <bool kAcross>
  JF_DEVICE Panel<Format, kKeys, kAcross> rows(int slot, const Block& block, int column,
                                               i64 columns) const {
    Element* const data = near<Element>(slot, block.stage);
    return {data, slots[slot].stride, block.first, column, block.count, int(columns)};
  }

  template <bool kAcross>
  JF_DEVICE Panel<Format, kRows, kAcross> weights(int slot, const Block& block) const {
    return {near<Element>(slot, block.stage),
            slots[slot].stride,
            first,
            block.first,
            count,
            block.count};
  }

  JF_DEVICE Square<Real> square(int slot, i64 column) const {
    return {near<Real>(slot) + opaque(threadIdx.x) / kWarp * kSquare, own_first(), column};
  }

  // It starts as zeros.
  JF_DEVICE Sheet<Format> sheet(int slot) const { return zeroed(far(slot)); }

  template <int kColumns>
  JF_DEVICE auto sums(int slot, const Columns<kColumns>& columns, i64 width) const {
    const Square<Real> weights{reinterpret_cast<Real*>(near()) + warp_in_block() * kSquare};
    const Room<Format> room{far(slot), weights, own_count};
    return typename Format::template Sums<kColumns>(room, columns.count(width));
  }

  // Code for each query, or for each key

  template <class Use>
  JF_DEVICE void for_queries(Use use) const {
    __syncwarp();
    if (lane_index() < own_count) use(own_first() + lane_index());
    __syncwarp();
  }

  // Calls `use(query, line)`.
  template <class Use>
  JF_DEVICE void for_lines(Use use) const {
    __syncwarp();
    JF_ROLLED for (int row = line_of_quad<Format>(quad()); row < own_count; row += 8)
        use(own_first() + row, Line<Format>{own_first() + row});
    __syncwarp();
  }

  // Calls with different numbers go to different warps.
  template <class Use>
  JF_DEVICE void for_keys(const Block& block, int number, Use use) const {
    if (warp_in_block() == number % kTileWarps && lane_index() < block.count)
      use(block.first + lane_index());
  }

  template <class Use>
  JF_DEVICE void for_lines(const Block& block, Use use) const {
    const int row = line_of_quad<Format>(threadIdx.x / 4);
    if (row < block.count) use(block.first + row, Line<Format>{block.first + row});
  }

  // Calls `use(first, last)` for each 32 of a sweep's columns.
  template <int kColumns, class Use>
  JF_DEVICE void for_parts(const Columns<kColumns>& columns, Use use) const {
    const int end = own_count ? columns.first + columns.count(columns.width) : 0;
    JF_ROLLED for (int at = columns.first; at < end; at += kKeys)
        use(opaque(at), min(at + kKeys, end));
  }

  // For terms that are no product: `term(query, key, column)`.
  template <class Term>
  JF_DEVICE void add_terms(const Sheet<Format>& to, const Live& live, Term term) const {
    JF_ROLLED for (int row = 0; row < own_count; ++row) {
      const KeySet keys = live.of_row(row);
      JF_ROLLED for (int at = lane_index(); at < to.width; at += kWarp) {
        Real sum = 0;
        keys.each([&](i64 key) JF_LAMBDA { sum += term(own_first() + row, key, at); });
        to.at(own_first() + row, at) += sum;
      }
    }
  }

  // Sweeps

  // The least range that holds `range_of(query)` for each of the tile's queries.
  template <class RangeOf>
  JF_DEVICE Range reach(RangeOf range_of) const {
    Range all{INT64_MAX, INT64_MIN};
    JF_ROLLED for (int row = lane_index(); row < count; row += kWarp) {
      const Range own = range_of(first + row);
      if (own.start < own.stop) all = {min(all.start, own.start), max(all.stop, own.stop)};
    }
    JF_ROLLED for (int distance = 1; distance < kWarp; distance *= 2) {
      all.start = min(all.start, __shfl_xor_sync(kAllLanes, all.start, distance));
      all.stop = max(all.stop, __shfl_xor_sync(kAllLanes, all.stop, distance));
    }
    return all;
  }

  // `fetch(block)` begins to fill a stage, and `compute(block, live)` reads it a turn later, while
  // the other is being filled.
  template <class Judge, class Narrow, class Fetch, class Compute>
  JF_DEVICE Seen sweep(Range keys, Judge judge, Narrow narrow, Fetch fetch, Compute compute) const {
    Finder<Judge> finder(keys);
    Seen seen{};
    Block block{0, 0, 1};
    JF_ROLLED while (true) {
      finder.step(judge);
      const Block next = finder.block(block.stage ^ 1);
      if (block.count || !next.count) Format::wait_for_copies();
      __syncthreads();  // this block's stage is full, and no warp still reads the other
      if (!block.count && !next.count) return seen;
      if (next.count) fetch(next);
      if (block.count && own_count) {
        const unsigned all = ~0u >> (kKeys - block.count);
        const int rows = opaque(own_count) - quad();
        const unsigned upper = rows > 0 ? all : 0, lower = rows > 8 ? all : 0;
        Live live{own_first(), block.first, block.count, upper, lower, block.has_holes};
        if constexpr (Finder<Judge>::kHasTest) {
          if (block.has_holes) live.narrow(narrow);
        }
        seen.bits |= min(live.upper, 1u) + 2 * min(live.lower, 1u);
        if (!block.has_holes || __any_sync(kAllLanes, live.upper | live.lower))
          compute(block, live);
      }
      block = finder.block(next.stage);
    }
  }

  JF_DEVICE void note(const Numbers<Real, false>& to, Seen seen) const {
    __syncwarp();
    if (lane_in_quad() == 0) JF_EACH(half, 2) to.in_pair(2 * half) = seen[half];
    __syncwarp();
  }

  // Tiles with loops of their own, which may be cut

  // Calls `use(iteration)` for this piece's iterations that may have terms. Lanes test 32 at once.
  template <class HasTerms, class Use>
  JF_DEVICE void for_iterations(HasTerms has_terms, Use use) const {
    JF_ROLLED for (i64 at = job.iterations ? piece.number % step() : 0; at < job.iterations;
                   at += step()) {
      const i64 own = at + lane_index() * step();
      const bool counts = own < job.iterations && (is_whole() || has_terms(own));
      const unsigned found = __ballot_sync(kAllLanes, counts);
      at += (found ? __ffs(found) - 1 : kWarp - 1) * step();
      if (found) use(at);
    }
  }

  // Pieces beyond one for each iteration share out its keys.
  JF_DEVICE Range share_of(Range keys) const {
    if (piece.count <= job.iterations) return keys;
    const int number = piece.number / step();
    const i64 all = keys.length(), each = ceil_div(all, i64(piece.count / step()) * kKeys) * kKeys;
    return {keys.start + min(number * each, all), keys.start + min((number + 1) * each, all)};
  }

  JF_DEVICE Totals<Format> totals(int slot, const Matrix& to) const {
    const Lines<Format> lines{to.data, to.dtype, to.origin, to.down};
    if (is_whole()) return {lines, {}};
    auto* const data = reinterpret_cast<typename Format::Total*>(record(slot) + kHeadingBytes);
    return {lines, {data, first, slots[slot].stride}};
  }

  JF_DEVICE void begin(int slot, const Matrix& to) const {
    if (is_whole()) return;
    zeroed(totals(slot, to).sheet);
    if (piece.count == 1 || threadIdx.x != 0) return;
    const Slot& own = slots[slot];
    *reinterpret_cast<Heading*>(record(slot)) = {
        to.data,    to.position(first, 0), to.down,     own.stage_bytes, count,
        own.stride, piece.number,          piece.count, to.dtype};
  }

  JF_DEVICE void finish(const Totals<Format>& totals) const {
    if (is_whole() || piece.count > 1) return;
    for_lines([&](i64 row, const Line<Format>& line) JF_LAMBDA {
      line.write(totals.lines, 0, totals.sheet.width,
                 [&](i64 column) JF_LAMBDA { return Real(totals.sheet.at(row, column)); });
    });
  }

 private:
  JF_DEVICE i64 own_first() const { return first + opaque(threadIdx.x) / kWarp * kRows; }
  JF_DEVICE bool is_whole() const {
    return piece.count == 1 && job.iterations == 1 && job.is_plain;
  }
  JF_DEVICE int step() const { return int(min<i64>(piece.count, job.iterations)); }

  JF_DEVICE char* record(int slot) const {
    return slots[slot].offset +
           (piece.count > 1 ? job.records + piece.record * job.record_bytes : far() + job.totals);
  }

  JF_DEVICE char* near() const {
    if (Format::kTensorCores || !job.near) return shared;
    return job.near + blockIdx.x * job.near_bytes;
  }

  template <class T>
  JF_DEVICE T* near(int slot, int stage = 0) const {
    using Index = std::conditional_t<Format::kTensorCores, int, i64>;
    const Slot& own = slots[slot];
    return reinterpret_cast<T*>(near() + (Index(own.offset) + stage * Index(own.stage_bytes)));
  }

  JF_DEVICE char* far() const { return job.far + blockIdx.x * job.far_bytes; }

  JF_DEVICE Sheet<Format> far(int slot) const {
    auto* const data = reinterpret_cast<typename Format::Total*>(far() + slots[slot].offset);
    return {data, first, slots[slot].stride};
  }

  JF_DEVICE Sheet<Format> zeroed(const Sheet<Format>& sheet) const {
    __syncwarp();
    JF_ROLLED for (i64 at = lane_index(); at < i64(own_count) * sheet.width; at += kWarp)
        sheet.at(own_first(), at) = 0;
    __syncwarp();
    return sheet;
  }
};

}  // namespace jf::tiles
