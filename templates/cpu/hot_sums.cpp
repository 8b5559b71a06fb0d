#include "cpu/hot_sums.h"

#include <unordered_map>
#include <vector>

namespace jf {

struct HotSums::Totals : std::unordered_map<float*, std::vector<double>> {};

HotSums::HotSums(i64 units, i64 additions)
    : counts_(additions > kPeriod ? new uint8_t[units]() : nullptr) {}

HotSums::~HotSums() = default;

void HotSums::set_aside(float* sums, i64 size) {
  if (size == 0) return;  // it has the address of the next unit
  if (!totals_) totals_ = std::make_unique<Totals>();
  std::vector<double>& totals = (*totals_)[sums];
  totals.resize(size);
  for (i64 k = 0; k < size; ++k) totals[k] += sums[k];
  memset(sums, 0, size * sizeof(float));
}

void HotSums::finish() {
  if (!totals_) return;
  for (const auto& [sums, totals] : *totals_) {
    for (size_t k = 0; k < totals.size(); ++k) sums[k] = float(totals[k] + sums[k]);
  }
  totals_.reset();
}

}  // namespace jf
