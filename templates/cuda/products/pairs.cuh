// A number for each pair of a warp's 16 queries and a block's 32 keys.
#pragma once

#include "cuda/products/layout.cuh"
#include "cuda/rows/reducers.cuh"

// A function that is called, and not inlined. It is then compiled once, and what it derives from
// its arguments takes no registers in the loops around it.
#define JF_APART __device__ __attribute__((noinline))

namespace jf::tiles {

constexpr int kOwn = kRows * kKeys / kWarp;  // the pairs of one thread

// The same number, from which the compiler derives nothing ahead of time. It would otherwise keep
// each of many such values in a register throughout a sweep.
JF_DEVICE unsigned opaque(unsigned number) {
  asm volatile("" : "+r"(number));
  return number;
}

// The four lanes of a quad have the same two queries: that of its number, and the one 8 later.
JF_DEVICE int quad() { return opaque(threadIdx.x) % kWarp / 4; }
JF_DEVICE int lane_in_quad() { return opaque(threadIdx.x) % 4; }

// Of a thread's pair `k`: which of those queries it has, and which key.
JF_DEVICE constexpr int half_of(int k) { return k / 2 % 2; }
JF_DEVICE int row_of(int k) { return quad() + 8 * half_of(k); }
JF_DEVICE constexpr int keys_before(int k) { return k / 4 * 8 + k % 2; }  // from that of its first
JF_DEVICE int key_of(int k) { return keys_before(k) + 2 * lane_in_quad(); }

// In registers, as the tensor cores leave them: each of `eights` has 8 keys.
template <class Real>
struct Pairs {
  Real eights[4][4] = {};

  JF_DEVICE Real& operator[](int k) { return eights[k / 4][k % 4]; }
  JF_DEVICE Real operator[](int k) const { return eights[k / 4][k % 4]; }
};

// Calls `use(k)` for each of a thread's pairs. Doubles would not fit the registers all at once.
template <class Real, class Use>
JF_DEVICE void for_pairs(Use use) {
  if constexpr (sizeof(Real) == 4) {
    JF_EACH(k, kOwn) use(k);
  } else {
    JF_ROLLED for (int k = 0; k < kOwn; ++k) use(k);
  }
}

// In memory, where any lane of the warp can read any of them. It also takes 32 columns of sums.
template <class Real>
struct Square {
  Real* data;
  i64 first_row, first_column;
  Real* first_pair = &own(quad(), key_of(0));  // of this thread

  // Its gaps put in different banks what the lanes write together, and what they read together.
  JF_DEVICE static constexpr int place(int row, int column) {
    return column * 20 + int(unsigned(column) / 8) * 8 + row;
  }
  JF_DEVICE Real& own(int row, int column) const { return data[place(row, column)]; }
  JF_DEVICE Real& at(i64 row, i64 column) const {
    return own(int(row - first_row), int(column - first_column));
  }

  JF_DEVICE void put(const Pairs<Real>& pairs) const {
    __syncwarp();
    JF_EACH(k, kOwn) in_pair(k) = pairs[k];
    __syncwarp();
  }

  JF_DEVICE Real& in_pair(int k) const { return first_pair[place(8 * half_of(k), keys_before(k))]; }
};

// A number for each query of a tile, or for each key of a block.
template <class Real, bool kOfKeys>
struct Numbers {
  Real* data;
  i64 first;

  JF_DEVICE Real& operator[](i64 index) const { return data[int(index - first)]; }
  JF_DEVICE Real& in_pair(int k) const {
    return data[kOfKeys ? key_of(k) : warp_in_block() * kRows + row_of(k)];
  }
};

// Some of a block's keys.
struct KeySet {
  i64 first;
  unsigned bits;

  template <class Use>
  JF_DEVICE void each(Use use) const {
    JF_ROLLED for (unsigned rest = bits; rest; rest &= rest - 1) use(first + (__ffs(rest) - 1));
  }

  // For the keys of this thread's pairs, up to some last one. It tests the first in place of those
  // after that, so that it needs no branch.
  template <class Test>
  JF_DEVICE void keep(Test test) {
    const unsigned own = bits >> key_of(0);
    unsigned passed = 0;
    JF_EACH(k, kOwn) {
      if (half_of(k)) continue;
      const int key = keys_before(k);
      passed |= unsigned(test(first + key_of(0) + (own >> key & 1 ? key : 0))) << key;
    }
    bits &= passed << key_of(0);
  }
};

// Which of a warp's pairs are live. The others may hold anything.
struct Live {
  i64 first_query, first_key;
  int keys;
  unsigned upper, lower;  // the live keys of this thread's two queries
  bool has_holes;         // some query of the tile may not have all of the block's keys

  JF_DEVICE bool operator[](int k) const { return (half_of(k) ? lower : upper) >> key_of(k) & 1; }

  // Rows past the tile's last query need no mask, as nothing reads their sums.
  template <class Real>
  JF_DEVICE void mask(Pairs<Real>& pairs, Real otherwise) const {
    if (!has_holes && keys == kKeys) return;
    const unsigned own[2] = {opaque(upper >> key_of(0)), opaque(lower >> key_of(0))};
    JF_EACH(k, kOwn) pairs[k] = own[half_of(k)] & 1u << keys_before(k) ? pairs[k] : otherwise;
  }

  // `number(query, key)` for each of this thread's pairs, live or not.
  template <class Real, class Number>
  JF_DEVICE Pairs<Real> numbers(Number number) const {
    Pairs<Real> pairs;
    for_pairs<Real>([&](int k) JF_LAMBDA {
      pairs[k] = number(first_query + row_of(k), first_key + key_of(k));
    });
    return pairs;
  }

  // Bit `k` says whether dropout keeps pair `k`. Four draws at a time hide each other's latency,
  // and more would take registers.
  template <class Keeps>
  JF_DEVICE unsigned kept(bool draws, Keeps keeps) const {
    unsigned dropped = 0;
    JF_ROLLED for (int first = 0; draws && first < kOwn; first += 4) {
      const i64 key = first_key + key_of(first);
      JF_EACH(k, 4) {
        dropped |= unsigned(!keeps(first_query + row_of(k), key + k % 2)) << (first + k);
      }
    }
    return ~dropped;
  }

  // Calls `use(query, keys)` for the pairs that this thread has.
  template <class Use>
  JF_DEVICE void for_queries(Use use) {
    __syncwarp();
    JF_ROLLED for (int half = 0; half < 2; ++half) for_query(half, use);
    __syncwarp();
  }

  // The same, but `use` drops the keys that are not live after all.
  template <class Use>
  JF_DEVICE void narrow(Use use) {
    JF_ROLLED for (int half = 0; half < 2; ++half) {
      KeySet own = for_query(half, use);
      own.bits |= __shfl_xor_sync(kAllLanes, own.bits, 1);
      own.bits |= __shfl_xor_sync(kAllLanes, own.bits, 2);
      upper = half ? upper : own.bits, lower = half ? own.bits : lower;
    }
  }

  // For all lanes together. Each may ask for another row.
  JF_DEVICE KeySet of_row(int row) const {
    const u64 both = __shfl_sync(kAllLanes, u64(lower) << 32 | upper, row % 8 * 4);
    return {first_key, unsigned(both >> row / 8 * 32)};
  }

  // Calls `use(query, key)` for each live pair. A lane goes down a diagonal, where a place such as
  // `i - j` stays the same.
  template <class Use>
  JF_DEVICE void for_diagonals(Use use) const {
    JF_ROLLED for (int turn = 0; turn < kRows; ++turn) {
      const int row = (turn + lane_index() / 8) % kRows, key = (lane_index() + row) % kKeys;
      if (of_row(row).bits >> key & 1) use(first_query + row, first_key + key);
    }
  }

 private:
  template <class Use>
  JF_DEVICE KeySet for_query(int half, Use use) const {
    KeySet own{first_key, (half ? lower : upper) & 0x03030303u << key_of(0)};
    if (own.bits) use(first_query + (quad() + 8 * half), own);
    return own;
  }
};

// Whether each of a thread's two queries has had a live pair in a sweep.
struct Seen {
  unsigned bits;

  JF_DEVICE bool operator[](int half) const { return bits >> half & 1; }
};

// In an operand, this stands for a term that is left out, whatever the other factor is.
template <class Real>
JF_DEVICE bool is_gap(Real value) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, u64>;
  return bit_cast<Bits>(value) == bit_cast<Bits>(Real(-0.0));
}

}  // namespace jf::tiles
