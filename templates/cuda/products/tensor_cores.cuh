// Products of float16 or bfloat16 on tensor cores, with their sums in float32 registers.
#pragma once

#include "cuda/products/instructions.cuh"
#include "cuda/products/plain.cuh"

namespace jf::tiles {

enum class Factor { First, Second };

// Loads 16 rows by 16 columns of a panel or, with kFlipped, of its transpose. A product sums along
// those columns. The first factor has its quarters down and then across; the second is two operands
// of 8 rows each, so it has them across and then down.
template <Factor kFactor, bool kFlipped, class Panel>
class Quarters {
 public:
  JF_DEVICE explicit Quarters(const Panel& panel, int row = 0) {
    const int line = lane_index() % 8, odd = lane_index() / 8 % 2, late = lane_index() / 16;
    row += (kFactor == Factor::First ? odd : late) * 8 + (kTurns ? 0 : line);
    const int column = (kFactor == Factor::First ? late : odd) * 8 + (kTurns ? line : 0);
    JF_EACH(half, 2) {
      const int own = place(row + (kTurns ? 16 * half : 0), column + (kTurns ? 0 : 16 * half));
      at_[half] = reinterpret_cast<const char*>(panel.data) + opaque(own);
    }
  }

  // A first factor's `row` is 0.
  JF_DEVICE void load(unsigned (&to)[4], int row, int column) const {
    const int half = (kTurns ? row : column) / 16 % 2;
    const int further = kTurns ? place(row - 16 * half, column) : place(row, column - 16 * half);
    ptx::load_matrices<kTurns>(to, at_[half] + further);
  }

  JF_DEVICE void skip(int columns) { JF_EACH(half, 2) at_[half] += place(0, columns); }

 private:
  static constexpr bool kTurns = kFlipped != Panel::kTransposed;

  // In bytes.
  JF_DEVICE static constexpr int place(int row, int column) {
    return 2 * (kFlipped ? Panel::place(column, row) : Panel::place(row, column));
  }

  const char* at_[2];  // in each half of a patch's line
};

template <Fit kSuited, class T>
struct TensorCores {
  using Element = T;
  using Real = float;
  using Total = float;
  static constexpr bool kTensorCores = true;
  static constexpr int kRun = 8, kColumnUnit = kPatch;
  // See RunningMax. Float16 has no range to spare for greater weights.
  static constexpr float kHeadroom = std::is_same_v<T, Half> ? 0 : 4;

  static bool suits(Fit fit) { return fit == kSuited; }

  // Their results are rounded to 16 bits, so a few of their own last bits do not matter.
  JF_DEVICE static float exp(float x) { return ptx::quick_exp2(x * 1.44269504f); }
  JF_DEVICE static float sigmoid(float x) { return ptx::quick_reciprocal(1 + exp(-x)); }

  struct Max {
    JF_DEVICE static float of(float a, float b) { return ptx::greater(a, b); }
  };

  template <class Tensor>
  JF_DEVICE static float read(const Tensor& tensor, i64 position) {
    return reinterpret_cast<const T*>(tensor.data)[position];
  }

  JF_DEVICE static uint4 packed(const teams::Row<float, 8>& run) {
    uint4 bits;
    bits.x = ptx::packed<T>(run[0], run[1]), bits.y = ptx::packed<T>(run[2], run[3]);
    bits.z = ptx::packed<T>(run[4], run[5]), bits.w = ptx::packed<T>(run[6], run[7]);
    return bits;
  }

  JF_DEVICE static void copy(void* to, const void* from, bool reads) {
    ptx::copy_async(to, from, reads);
  }

  JF_DEVICE static void wait_for_copies() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  template <class Weights>
  JF_DEVICE static Pairs<float> pairs_of(const Weights& panel) {
    Pairs<float> pairs;
    const Quarters<Factor::First, false, Weights> own(panel, warp_in_block() * kRows);
    JF_EACH(step, 2) {
      unsigned quarters[4];
      own.load(quarters, 0, 16 * step);
      JF_EACH(k, 8) {
        T element;
        element.bits = uint16_t(quarters[k / 2] >> k % 2 * 16);
        pairs[8 * step + k] = element;
      }
    }
    return pairs;
  }

  template <bool kQueryGaps, bool kKeyGaps, class Queries, class Keys>
  JF_DEVICE static Pairs<float> dots(const Queries& queries, const Keys& keys, int width,
                                     const Live& live) {
    Pairs<float> dots;
    Quarters<Factor::First, false, Queries> first(queries, warp_in_block() * kRows);
    Quarters<Factor::Second, false, Keys> second(keys);
    JF_ROLLED for (int left = width; left > 0; left -= 2 * kPatch) {
      JF_EACH(step, 4) {
        if (step == 2 && left <= kPatch) break;
        unsigned a[4], b[4];
        first.load(a, 0, 16 * step);
        JF_EACH(half, 2) second.load(b, 16 * half, 16 * step), multiply(dots, half, a, b);
      }
      first.skip(2 * kPatch), second.skip(2 * kPatch);
    }
    if constexpr (kQueryGaps || kKeyGaps) {
      if (!are_finite(dots, live))
        return dots_with_gaps<TensorCores, kQueryGaps, kKeyGaps>(queries, keys, width);
    }
    return dots;
  }

  template <int kColumns>
  class Sums {
   public:
    template <class Room>
    JF_DEVICE Sums(const Room&, int count) : count_(count) {}

    // A term that is left out has a factor of zero. That will do unless the other is not finite.
    template <bool kWeightGaps, bool kRowGaps, class Rows>
    JF_DEVICE void add(Pairs<float>& weights, const Live& live, const Rows& rows) {
      if (count_ == 0) return;
      if (((kWeightGaps || live.has_holes) && !is_finite(rows, count_)) ||
          (kRowGaps && !are_finite(weights, live))) {
        return add_with_gaps<kWeightGaps, kRowGaps>(weights, live, rows);
      }
      live.mask(weights, 0.0f);
      unsigned a[2][4], b[4];
      JF_EACH(k, kOwn / 2) a[k / 4][k % 4] = ptx::packed<T>(weights[2 * k], weights[2 * k + 1]);
      const Quarters<Factor::Second, true, Rows> second(rows);
      JF_EACH(part, kParts) {
        if (part * kKeys >= count_) break;
        JF_EACH(step, 2) JF_EACH(half, 2) {
          second.load(b, part * kKeys + 16 * half, 16 * step);
          multiply(parts_[part], half, a[step], b);
        }
      }
    }

    // Each of this thread's two queries has a factor.
    JF_DEVICE void scale(float upper, float lower) {
      JF_EACH(part, kParts) {
        if (part * kKeys >= count_) break;
        JF_EACH(k, kOwn) parts_[part][k] *= half_of(k) ? lower : upper;
      }
    }

    // The 32 columns from `first` on.
    JF_DEVICE void show(const Square<float>& square, int first) const {
      JF_EACH(part, kParts) if (part * kKeys == first) square.put(parts_[part]);
    }

   private:
    static constexpr int kParts = kColumns / kKeys;

    template <bool kWeightGaps, bool kRowGaps, class Rows>
    JF_DEVICE void add_with_gaps(const Pairs<float>& weights, const Live& live, const Rows& rows) {
      const int first = key_of(0);
      JF_ROLLED for (int key = 0; key < live.keys; ++key) {
        float own[2] = {};
        bool counts[2];
        JF_EACH(k, kOwn)
        own[half_of(k)] = keys_before(k) == key - first ? weights[k] : own[half_of(k)];
        JF_EACH(half, 2) {
          own[half] = __shfl_sync(kAllLanes, own[half], 4 * quad() + key % 8 / 2);
          counts[half] = (half ? live.lower : live.upper) >> key & 1;
          counts[half] &= !(kWeightGaps && is_gap(own[half]));
        }
        JF_EACH(part, kParts) {
          if (part * kKeys >= count_) break;
          JF_EACH(k, kOwn) {
            const float value =
                (&rows.own(key, first + keys_before(k)))[Rows::place(0, part * kKeys)];
            if (counts[half_of(k)] && !(kRowGaps && is_gap(value)))
              parts_[part][k] = ::fmaf(own[half_of(k)], value, parts_[part][k]);
          }
        }
      }
    }

    Pairs<float> parts_[kParts];
    int count_;
  };

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;

  // Adds to the first or the last 16 columns.
  JF_DEVICE static void multiply(Pairs<float>& sums, int half, const unsigned (&a)[4],
                                 const unsigned (&b)[4]) {
    ptx::multiply<T>(sums.eights[2 * half], a, b[0], b[1]);
    ptx::multiply<T>(sums.eights[2 * half + 1], a, b[2], b[3]);
  }

  // The next two are for a whole warp. This one asks whether they are still finite as a T.
  JF_DEVICE static bool are_finite(const Pairs<float>& pairs, const Live& live) {
    bool fits = true;
    JF_EACH(k, kOwn) fits &= !live[k] || ::fabsf(pairs[k]) <= (kIsHalf ? 65504.0f : 3.38e38f);
    return !__any_sync(kAllLanes, !fits);
  }

  // The patches of a block's keys lie end to end.
  template <class Rows>
  JF_DEVICE static bool is_finite(const Rows& rows, int columns) {
    const uint4* own = reinterpret_cast<const uint4*>(rows.data) + opaque(threadIdx.x) % kWarp;
    unsigned seen[2] = {};
    JF_ROLLED for (int left = rounded_up(opaque(columns), kPatch); left > 0; left -= 2 * kRun) {
      JF_EACH(part, 2) {
        const uint4 bits = *own;
        seen[0] = ptx::add_zero_times<T>(ptx::add_zero_times<T>(seen[0], bits.x), bits.y);
        seen[1] = ptx::add_zero_times<T>(ptx::add_zero_times<T>(seen[1], bits.z), bits.w);
        own += kWarp;
      }
    }
    return !__any_sync(kAllLanes, seen[0] | seen[1]);
  }
};

struct Float16 : TensorCores<Fit::Float16, Half> {};
struct Bfloat16 : TensorCores<Fit::Bfloat16, BFloat16> {};

}  // namespace jf::tiles
