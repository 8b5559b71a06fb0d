#include "cuda/products/scattered.cuh"

#include "cuda/products/elements.cuh"

namespace jf::tiles {
namespace {

// Each word passes on all but the digit that is nearest to zero. So no two digits cancel, and those
// above a negative sum are zeros.
template <class Real>
JF_DEVICE double value_of(const Atomic* words) {
  using D = Digits<Real>;
  if (const Atomic special = words[D::kCount])
    return special == D::kAbove ? INFINITY : special == D::kBelow ? -INFINITY : NAN;
  constexpr int kUnit = -(D::kSpecial / 2 + D::kFraction);  // the exponent of the lowest bit
  double sum = 0;
  i64 carry = 0;
  JF_ROLLED for (int k = 0; k < D::kCount; ++k) {
    const i64 word = i64(words[k]) + carry;
    carry = k + 1 < D::kCount ? (word + (1 << (D::kBits - 1))) >> D::kBits : 0;
    if (const i64 digit = word - carry * (1 << D::kBits))
      sum += ::ldexp(double(digit), kUnit + k * D::kBits);
  }
  return sum;
}

template <class Real>
JF_KERNEL write_sums_kernel(Faults faults, const Atomic* words, char* data, DType dtype,
                            i64 count) {
  if (faults.earlier()) return;
  for (i64 at = thread_index(); at < count; at += grid_threads())
    write_float(data, dtype, at, value_of<Real>(words + at * Digits<Real>::kWords));
}

}  // namespace

ScatteredSums zeroed_sums(Device& device, const Tensor& target, bool in_double) {
  const i64 bytes = sizeof(Atomic) * (in_double ? Digits<double>::kWords : Digits<float>::kWords);
  if (target.numel() == 0) return {};
  void* const words = device.memory(target.numel(), bytes);
  device.fill(words, 0, target.numel() * bytes);
  return {static_cast<Atomic*>(words)};
}

void write_sums(Device& device, const ScatteredSums& sums, const Tensor& target, bool in_double) {
  if (target.numel() == 0) return;
  device.launch(Checks::No, in_double ? write_sums_kernel<double> : write_sums_kernel<float>,
                device.blocks_for(target.numel()), sums.words, target.data, target.dtype,
                target.numel());
}

}  // namespace jf::tiles
