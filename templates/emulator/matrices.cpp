// mma.sync and ldmatrix. Each lane brings its operands, and the last to come does the warp's work.
//
// Both see an 8 by 8 matrix of 16-bit elements as one register in each lane: lane 4 * r + p holds
// columns 2 * p and 2 * p + 1 of row r, the first in its low bits.
#include <math.h>
#include <string.h>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr int kRowBytes = 16;

// So that lanes at different instructions on one line do not meet.
enum Variant { kMultiply = 1, kLoad = 4 };

float from_bfloat16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  memcpy(&value, &wide, sizeof(value));
  return value;
}

struct Halves {
  float values[1 << 16];

  Halves() {
    for (int bits = 0; bits < 1 << 15; ++bits) {
      const int exponent = bits >> 10, fraction = bits & 1023;
      values[bits] = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(1024 + fraction, exponent - 25);
      values[bits | 1 << 15] = -values[bits];
    }
  }
};

struct Factors {
  float* sums;
  const unsigned* a;
  uint64_t b;
};

// The registers of `a` are its quarters, down and then across. Those of `b` are the two halves of
// its transpose. A lane's sums lie as its elements of the first two quarters of `a` do.
template <class Widen>
void multiply_all(const void* const* brought, Widen widen) {
  using Four = float __attribute__((vector_size(16)));
  float a[16][16];
  Four b[16][2];
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    const Factors& own = *static_cast<const Factors*>(brought[lane]);
    const unsigned row = lane / 4, k = lane % 4 * 2;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      a[row + i / 2 % 2 * 8][k + i / 4 * 8 + i % 2] = widen(own.a[i / 2] >> i % 2 * 16);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) b[k + i / 2 * 8 + i % 2][row / 4][row % 4] = widen(own.b >> i * 16);
  }
  for (int row = 0; row < 8; ++row) {
    // Every element adds its products in the order of k, so swapping the operands changes no bit.
    Four upper[2] = {}, lower[2] = {};
    for (int k = 0; k < 16; ++k) {
      upper[0] += a[row][k] * b[k][0], upper[1] += a[row][k] * b[k][1];
      lower[0] += a[row + 8][k] * b[k][0], lower[1] += a[row + 8][k] * b[k][1];
    }
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) {
      float* const sums = static_cast<const Factors*>(brought[row * 4 + column / 2])->sums;
      sums[column % 2] += upper[column / 4][column % 4];
      sums[column % 2 + 2] += lower[column / 4][column % 4];
    }
  }
}

void multiply_halves(const void* const* brought) {
  static const Halves halves;
  multiply_all(brought, [](uint16_t bits) { return halves.values[bits]; });
}

void multiply_bfloat16s(const void* const* brought) {
  multiply_all(brought, [](uint16_t bits) { return from_bfloat16(bits); });
}

struct Load {
  bool transposed;
  int count;
  unsigned* to;
  const void* row;
};

void load_all(const void* const* brought) {
  const auto of = [brought](int lane) { return static_cast<const Load*>(brought[lane]); };
  for (int matrix = 0; matrix < of(0)->count; ++matrix) {
    const void* rows[8];
    uint16_t elements[8][8];
    for (int row = 0; row < 8; ++row) {
      check_matrix_row(rows[row] = of(8 * matrix + row)->row, 8 * matrix + row);
      memcpy(elements[row], rows[row], kRowBytes);
    }
    if (running->counting) count_matrix_load(rows);
    const bool transposed = of(0)->transposed;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      const unsigned row = lane / 4, column = lane % 4 * 2;
      of(lane)->to[matrix] =
          transposed ? unsigned{elements[column + 1][row]} << 16 | elements[column][row]
                     : unsigned{elements[row][column + 1]} << 16 | elements[row][column];
    }
  }
}

}  // namespace

void multiply(Site site, bool halves, float* sums, const unsigned* a, uint64_t b) {
  require_sm80("mma.sync");
  touch(a, 16, 4, Access::Read, nullptr);
  touch(sums, 16, 4, Access::Write, nullptr);
  if (running->counting && running->thread % kWarp == 0) count_multiply();
  const Factors own{sums, a, b};
  act_as_warp(site, kMultiply + halves, &own, halves ? multiply_halves : multiply_bfloat16s);
}

void load_matrices(Site site, bool transposed, int count, unsigned* to, const void* row) {
  require_sm80("ldmatrix");
  touch(to, 4 * count, 4, Access::Write, nullptr);
  const Load own{transposed, count, to, row};
  act_as_warp(site, kLoad * count + transposed, &own, load_all);
}

}  // namespace emulator
