#include "cuda/products/layout.cuh"

#include "cuda/products/totals.cuh"

namespace jf::tiles {
namespace {

constexpr i64 kWidestRow = 1 << 30;
constexpr i64 kMostRecords = 1024;       // a few for each block of a large device
constexpr i64 kScratchBytes = 64 << 20;  // the aim for the records, and again for the blocks

i64 padded(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }

// Tensor cores get patches: see panels.cuh. Otherwise a row is an odd number of 16 bytes, so that
// those of eight rows are in different banks.
Slot panel(i64 rows, const Need& need, Bytes bytes) {
  const i64 columns = padded(need.width, kKeys);
  const i64 stride = columns && bytes.element != 2 ? columns + 16 / bytes.element : columns;
  return {0, rows * stride * bytes.element, int(stride)};
}

Slot slot_for(const Need& need, Bytes bytes) {
  const i64 sheet = kQueries * need.width * bytes.total;
  switch (need.use) {
    case Use::Numbers:
      return {0, kQueries * bytes.real};
    case Use::KeyNumbers:
      return {0, kKeys * bytes.real};
    case Use::QueryRows:
    case Use::Weights:
      return panel(kQueries, need, bytes);
    case Use::KeyRows:
      return panel(kKeys, need, bytes);
    case Use::Squares:
      return {0, need.width ? kTileWarps * kSquare * bytes.real : 0};
    case Use::Sums:
      return {0, bytes.element == 2 ? 0 : sheet, int(need.width)};
    case Use::Sheet:
      return {0, sheet, int(need.width)};
    default:
      return {0, kHeadingBytes + sheet, int(need.width)};
  }
}

// Puts a slot at the end of some memory.
void place(Slot& slot, const Need& need, i64& end) {
  slot.offset = end;
  end += slot.stage_bytes * (need.use >= Use::KeyNumbers && need.use <= Use::Weights ? 2 : 1);
}

i64 most_tiles(const Work& work) {
  return saturating_mul(work.heads, min(work.queries, work.queries / kQueries + work.bags));
}

i64 capacity_for(const Work& work, i64 record_bytes) {
  if (work.terms <= kLeastTerms || record_bytes == 0) return 0;
  const i64 pieces = saturating_mul(most_tiles(work), 2 * ceil_div(work.terms, kLeastTerms));
  return min(min(pieces, kMostRecords), kScratchBytes / record_bytes) / 2 * 2;
}

}  // namespace

Job lay_out(Device& device, const Work& work, std::initializer_list<Need> needs, Bytes bytes,
            Slot* slots) {
  Job job{work.bags, work.heads, work.iterations, work.is_plain, work.backwards};
  job.near_bytes = bytes.element == 2 ? 0 : kTileWarps * kSquare * bytes.real;
  int phases = 0;
  for (size_t at = 0; at < needs.size(); ++at) {
    const Need& need = needs.begin()[at];
    if (need.width > kWidestRow) device.call.refuse("on CUDA, a row has at most 2^30 columns");
    slots[at] = slot_for(need, bytes);
    phases = max(phases, need.phase);
    if (need.phase) continue;
    i64& end = need.use == Use::Totals  ? job.record_bytes
               : need.use >= Use::Sheet ? job.far_bytes
                                        : job.near_bytes;
    place(slots[at], need, end);
  }
  for (i64 phase = 1, lasting = job.near_bytes; phase <= phases; ++phase) {
    i64 end = lasting;
    for (size_t at = 0; at < needs.size(); ++at) {
      if (needs.begin()[at].phase == phase) place(slots[at], needs.begin()[at], end);
    }
    job.near_bytes = max(job.near_bytes, end);
  }
  job.totals = job.far_bytes;
  if (work.iterations != 1 || !work.is_plain) job.far_bytes += job.record_bytes;
  job.capacity = capacity_for(work, job.record_bytes);
  return job;
}

int provide(Device& device, const Work& work, bool is_shared, int resident, Job& job) {
  const i64 own_bytes = job.far_bytes + (is_shared ? 0 : job.near_bytes);
  i64 blocks = min<i64>(saturating_add(most_tiles(work), job.capacity), resident);
  if (own_bytes) blocks = min(blocks, kScratchBytes / own_bytes + 1);
  job.progress = device.scratch<Progress>(1);
  job.starts = device.scratch<i64>(saturating_add(work.bags, 1));
  if (job.capacity) {
    job.first_records = device.scratch<i64>(work.bags);
    job.records = static_cast<char*>(device.memory(job.capacity, job.record_bytes));
  }
  if (job.far_bytes) job.far = static_cast<char*>(device.memory(blocks, job.far_bytes));
  if (!is_shared) job.near = static_cast<char*>(device.memory(blocks, job.near_bytes));
  return int(blocks);
}

Fit fit_of(std::initializer_list<Tensor> operands) {
  unsigned dtypes = 0;
  for (const Tensor& tensor : operands) dtypes |= unsigned(tensor.present) << int(tensor.dtype);
  if (dtypes == 1u << int(DType::Float16)) return Fit::Float16;
  return dtypes == 1u << int(DType::Bfloat16) ? Fit::Bfloat16 : Fit::Floats;
}

}  // namespace jf::tiles
