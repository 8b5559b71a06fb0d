// The kernel of a recurrence. codegen/jagforge/kernel/recurrence.py has the terms.
//
// A group of lanes runs one slot, whose cells are in shared memory if they fit. Slots with no
// matrix in common run each by itself. Otherwise those of a block advance together, and all its
// threads make the products: a thread takes one column for several slots, and so reads the matrix
// once for all of them.
#pragma once

#include "cuda/products/instructions.cuh"
#include "cuda/rows/memo.cuh"
#include "cuda/rows/reciprocals.cuh"
#include "include/cells.h"

namespace jf::teams {

constexpr int kBand = 4;         // the slots whose sums a thread holds at once
constexpr int kSlotHeader = 16;  // in bytes: it has the length of the slot's range

template <int kCells>
struct SlotLayout {
  Cells<kCells> cells;
  int first_table;  // among the cells
  int slots;        // of a block
  i64 stride;
  char* memory;  // for each block, or null for shared memory
};

// A cell, or one of its halves. A thread reads and writes the columns that it has in any row.
template <class Format, class T>
struct CellRow {
  using Part = Row<T, Format::kSize>;
  static constexpr int kRun = Format::kVectors ? 4 : 1;

  T* data;
  i64 width;

  JF_DEVICE T& operator[](i64 index) const { return data[index]; }

  JF_DEVICE Part get(const Team& team, int chunk) const {
    Part part{};
    runs(team, chunk, [&](int first, Row<T, kRun>& run) {
      const Row<T, kRun> own = run;
      JF_EACH(k, kRun) part[first + k] = own[k];
    });
    return part;
  }

  JF_DEVICE void put(const Team& team, int chunk, const Part& part) const {
    runs(team, chunk, [&](int first, Row<T, kRun>& run) {
      Row<T, kRun> own;
      JF_EACH(k, kRun) own[k] = part[first + k];
      run = own;
    });
  }

 private:
  template <class Use>
  JF_DEVICE void runs(const Team& team, int chunk, Use use) const {
    auto columns = team.columns<Format>(width);
    columns.chunk = chunk;
    JF_EACH(run, Format::kSize / kRun) {
      if (columns.has(run * kRun))
        use(run * kRun, *reinterpret_cast<Row<T, kRun>*>(data + columns[run * kRun]));
    }
  }
};

template <class Real>
struct Matrix {
  const char* data;
  bool is_double;
  int rows, columns;

  JF_DEVICE Real operator[](i64 at) const {
    if (sizeof(Real) == 8 && is_double) return reinterpret_cast<const double*>(data)[at];
    return reinterpret_cast<const float*>(data)[at];
  }
};

template <class Format, int kCells>
class Recurrence {
  using Real = typename Format::Real;
  using Layout = SlotLayout<kCells>;

 public:
  JF_DEVICE Recurrence(const Team& team, const Layout& layout) : team_(team), layout_(layout) {}

  // The tensor has the precision of rows.
  template <class Tensor>
  JF_DEVICE Matrix<Real> matrix(const Tensor& tensor, i64 first, i64 rows, i64 columns) const {
    const bool is_double = tensor.dtype == DType::Float64;
    return {tensor.data + first * (is_double ? 8 : 4), is_double, int(rows), int(columns)};
  }

  template <bool kTogether, bool kReverse, class Begin, class End, class Iterate>
  JF_DEVICE void run(const Begin& begin, const End& end, const Iterate& iterate) const {
    const Job& job = team_.job();
    const int own = threadIdx.x >> job.lane_bits;
    const i64 bytes = layout_.slots * layout_.stride;
    char* const memory =
        layout_.memory ? layout_.memory + blockIdx.x * bytes : ptx::shared_memory();
    if constexpr (kTogether) {  // the products also read the slots that are idle
      JF_ROLLED for (i64 at = threadIdx.x; at < bytes / 16;
                     at += blockDim.x) reinterpret_cast<uint4*>(memory)[at] = uint4{};
    }
    JF_ROLLED for (i64 first = i64(blockIdx.x) * layout_.slots; first < job.iterations;
                   first += i64(gridDim.x) * layout_.slots) {
      Slots<kTogether, kReverse> slots{{team_, layout_, memory + own * layout_.stride, first + own},
                                       memory};
      slots.meet();
      if (own < layout_.slots && slots.iteration < job.iterations) begin(slots);
      i64 steps = slots.left;
      if constexpr (kTogether) {
        if (own < layout_.slots && team_.lane() == 0) *reinterpret_cast<i64*>(slots.data) = steps;
        __syncthreads();
        JF_ROLLED for (int at = 0; at < layout_.slots; ++at) steps =
            max(steps, *reinterpret_cast<const i64*>(memory + at * layout_.stride));
      }
      __syncwarp(team_.mask());
      JF_ROLLED for (;; --steps) {
        if (slots.left == 0) end(slots);
        if (steps <= 0) break;
        iterate(slots);
        slots.advance();
      }
    }
  }

 private:
  struct Slot {
    const Team& team;
    const Layout& layout;
    char* data;
    i64 iteration;
    mutable i64 time = 0, left = -1;  // no iteration is running with less than 0
    bool flipped = false;

    template <class T>
    JF_DEVICE CellRow<Format, T> half(int cell, bool second) const {
      char* const start = data + kSlotHeader + layout.cells.start(cell, second);
      return {reinterpret_cast<T*>(start), layout.cells.widths[cell]};
    }
    template <class T>
    JF_DEVICE auto before(int cell) const {
      return half<T>(cell, flipped);
    }
    template <class T>
    JF_DEVICE auto after(int cell) const {
      return half<T>(cell, !flipped);
    }
    template <class T>
    JF_DEVICE auto kept(int cell) const {
      return half<T>(cell, false);
    }
    template <class T>
    JF_DEVICE auto table(int number) const {
      return half<T>(layout.first_table + number, false);
    }
  };

  template <bool kTogether, bool kReverse>
  struct Slots : Slot {
    char* memory;
    bool has_multiplied = false;  // since the last phase

    JF_DEVICE void run(i64 start, i64 stop) const {
      this->left = length(start, stop);
      this->time = kReverse ? wrapping_sub<i64>(stop, 1) : start;
    }

    JF_DEVICE i64 later() const {
      const i64 ahead = min<i64>(this->left - 1, 4);
      return this->time + (kReverse ? -ahead : ahead);
    }

    // An iteration would otherwise wait for memory from its start to its end.
    template <class Tensor>
    JF_DEVICE void prefetch(const Tensor& tensor, i64 start, i64 width) const {
#ifndef JF_EMULATED
      const int size = tensor.dtype == DType::Float64 ? 8 : tensor.dtype == DType::Float32 ? 4 : 2;
      const int at = this->team.lane() * 32;
      if (at < width * size)
        asm volatile("prefetch.L1 [%0];" ::"l"(tensor.data + start * size + at));
#endif
    }

    JF_DEVICE void meet() const {
      if constexpr (kTogether) {
        __syncthreads();
      } else {
        __syncwarp(this->team.mask());
      }
    }

    template <class Phase>
    JF_DEVICE void each(const Phase& phase) {
      if (has_multiplied) __syncthreads();
      has_multiplied = false;
      if (this->left > 0) phase(*this);
      __syncwarp(this->team.mask());
    }

    JF_DEVICE void multiply(const Matrix<Real>& matrix, const CellRow<Format, Real>& left,
                            const CellRow<Format, Real>& result) {
      if (!has_multiplied) __syncthreads();
      has_multiplied = true;
      const i64 stride = this->layout.stride / sizeof(Real);
      const i64 own = (this->data - memory) / sizeof(Real);
      const int items = this->layout.slots / kBand * matrix.columns;
      JF_ROLLED for (int item = threadIdx.x; item < items; item += blockDim.x) {
        const int column = item % matrix.columns;
        const i64 band = item / matrix.columns * kBand * stride - own;
        Real sums[kBand] = {};
        JF_ROLLED for (int first = 0; first < matrix.rows; first += 64) {  // a long sum, in pieces
          Real piece[kBand] = {};
#pragma unroll 8
          for (int row = first; row < min(first + 64, matrix.rows); ++row) {
            const Real entry = matrix[i64(row) * matrix.columns + column];
            JF_EACH(s, kBand) piece[s] = ::fma(left.data[band + s * stride + row], entry, piece[s]);
          }
          JF_EACH(s, kBand) sums[s] += piece[s];
        }
        JF_EACH(s, kBand) result.data[band + s * stride + column] = sums[s];
      }
    }

    JF_DEVICE void advance() {
      this->flipped = !this->flipped;
      this->left = max<i64>(this->left - 1, -1);
      this->time = wrapping_add<i64>(this->time, kReverse ? -1 : 1);
    }
  };

  const Team& team_;
  const Layout& layout_;
};

template <class Step, class Format, int kCells>
__global__ void __launch_bounds__(kThreads, 1)
    recurrence_kernel(Faults faults, const __grid_constant__ Step step,
                      const __grid_constant__ Job job,
                      const __grid_constant__ SlotLayout<kCells> layout) {
  if (faults.earlier()) return;
  const Team team(job, Task{0});
  step.template run<Format>(team, Recurrence<Format, kCells>(team, layout));
}

// Runs the first format that suits. The last `tables` of the cells are for the rows that a phase
// keeps.
template <bool kTogether, class Format, class... Others, class Step, int kCells>
void recur(Device& device, const Step& step, i64 count, i64 width, Fit fit,
           const Cell (&cells)[kCells], int tables) {
  if constexpr (sizeof...(Others) > 0) {
    if (Format::kVectors ? fit >= Fit::Floats : !Format::suits(fit))
      return recur<kTogether, Others...>(device, step, count, width, fit, cells, tables);
  }
  constexpr int kReal = sizeof(typename Format::Real);
  const Job job = plan(device, Work{count, width}, fit, Format::kSize, kReal, 1).job;
  SlotLayout<kCells> layout{{cells, kReal, 16}, kCells - tables};
  layout.stride = saturating_add(layout.cells.starts[kCells], kSlotHeader);
  const int threads = kTogether ? kThreads : kBlock;
  layout.slots = threads >> job.lane_bits;
  if (kTogether) {  // as few as still leave each multiprocessor a block
    const i64 share = ceil_div(count, device.attribute(cudaDevAttrMultiProcessorCount));
    layout.slots = int(min<i64>(layout.slots, ceil_div(share, kBand) * kBand));
  }
  const i64 bytes = saturating_mul(layout.stride, layout.slots);
  int blocks = device.blocks_for(saturating_mul(ceil_div(count, layout.slots), threads), threads);
  if (bytes > 48 << 10) {
    blocks = device.one_wave(min<i64>(blocks, (256 << 20) / bytes + 1), 2);
    layout.memory = static_cast<char*>(device.memory(blocks, bytes));
  }
  device.launch(Checks::No, recurrence_kernel<Step, Format, kCells>,
                Grid(dim3(blocks), threads, layout.memory ? 0 : int(bytes)), step, job, layout);
}

}  // namespace jf::teams
