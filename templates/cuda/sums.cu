// Sums without atomics: the picks are sorted by unit, and each value of the target then gathers its
// own. The order of additions depends on the input alone, so results are reproducible to the bit.
//
// A hot unit would leave that to a few threads. So each chunk of the sorted picks that has only one
// unit is summed beforehand, in parallel, and the unit adds those partial sums instead.
#include "cuda/segment_scatter_add.cuh"
#include "cuda/sums.cuh"
#include "cuda/window.cuh"

namespace jf {
namespace {

struct Sorted {
  Picks picks;
  const i64* bounds;  // the picks before each unit
  int chunk_bits;
  i64 chunks;
  const i64* partial_starts;  // the values before each chunk's partial sum
  double* partials;           // doubles for any dtype, so that a hot unit's sums stay accurate
};

template <class Use>
JF_DEVICE void with_real(DType real, Use use) {
  if (real == DType::Float32) return use(float{});
  if (real == DType::Float16) return use(Half{});
  if (real == DType::Bfloat16) return use(BFloat16{});
  use(double{});
}

JF_DEVICE const SumJob& job_of(const SumPlan& plan, i64 unit) {
  struct FirstUnits {
    const SumJob* jobs;
    JF_INLINE i64 operator[](i64 group) const { return jobs[group].first_unit; }
  };
  if (plan.unit_starts) return plan.first_job;
  return plan.jobs[last_at_most(FirstUnits{plan.jobs}, 0, plan.tiles.groups - 1, unit)];
}

// Adds sorted picks [first, last), from value `column` of each on.
template <class T, class Sum, int kCount>
JF_DEVICE void add_run(const SumPlan& plan, const SumJob& job, const u64* numbers, i64 first,
                       i64 last, i64 column, Sum (&sums)[kCount]) {
  const T* const source = reinterpret_cast<const T*>(job.source) + column;
#pragma unroll 2
  for (; first < last; ++first) {
    const i64 pick = numbers[first];
    const i64 row = plan.pick_starts ? plan.pick_starts[pick] : pick - job.first_pick;
    Pack<T, kCount> pack;
    pack.load(source + row * job.source_stride);
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] += Accumulator<T>(pack.items[k]);
  }
}

// Makes a unit of every `count` segments. If `count` is 1, `starts` are those of the units already.
struct Grouping {
  const i64* starts;
  i64 *unit_starts, units;
  Divider count;
};

JF_KERNEL number_picks_kernel(Faults faults, Segments segments, Picks picks, Grouping grouping) {
  const bool failed = faults.earlier();  // the sort runs even then, so every entry is written
  for (i64 pick = thread_index(); pick < segments.count; pick += grid_threads()) {
    picks.units[pick] = failed ? 0 : grouping.count.div(segments.froms[pick]);
    picks.numbers[pick] = pick;
  }
  if (failed || !grouping.unit_starts) return;
  for (i64 unit = thread_index(); unit <= grouping.units; unit += grid_threads()) {
    grouping.unit_starts[unit] = grouping.starts[unit * grouping.count.divisor];
  }
}

JF_KERNEL find_bounds_kernel(Faults faults, const u64* units, i64 picks, i64* bounds, i64 count) {
  if (faults.earlier()) return;
  for (i64 unit = thread_index(); unit < count; unit += grid_threads()) {
    // Where each unit is picked once, as in a permutation, there is nothing to search for.
    if (0 < unit && unit < picks && i64(units[unit - 1]) < unit && unit <= i64(units[unit])) {
      bounds[unit] = unit;
    } else {
      const bool any = picks && i64(units[0]) < unit;
      bounds[unit] = any ? last_at_most(units, 0, picks - 1, unit - 1) + 1 : 0;
    }
  }
}

struct PartialSize {
  SumPlan plan;
  const u64* units;
  int chunk_bits;

  JF_DEVICE i64 operator()(i64 chunk) const {
    const u64 unit = units[chunk << chunk_bits];
    if (unit != units[((chunk + 1) << chunk_bits) - 1]) return 0;
    const i64 rows = plan.unit_starts ? plan.unit_starts[unit + 1] - plan.unit_starts[unit] : 1;
    return rows * job_of(plan, unit).width;
  }
};

JF_KERNEL partial_sums_kernel(Faults faults, const __grid_constant__ SumPlan plan,
                              const __grid_constant__ Sorted sorted) {
  if (faults.earlier()) return;
  const i64 count = sorted.partial_starts[sorted.chunks];
  for (i64 at = thread_index(); at < count; at += grid_threads()) {
    const i64 chunk = last_at_most(sorted.partial_starts, 0, sorted.chunks - 1, at);
    const i64 first = chunk << sorted.chunk_bits, last = (chunk + 1) << sorted.chunk_bits;
    const SumJob& job = job_of(plan, sorted.picks.units[first]);
    with_real(job.real, [&](auto real) {
      double sum[1] = {};
      const i64 column = at - sorted.partial_starts[chunk];
      add_run<decltype(real)>(plan, job, sorted.picks.numbers, first, last, column, sum);
      sorted.partials[at] = sum[0];
    });
  }
}

template <class T, int kCount>
JF_DEVICE void sum_unit(const SumPlan& plan, const Sorted& sorted, const SumJob& job, i64 unit,
                        i64 column, T* target) {
  Accumulator<T> sums[kCount] = {};
  const int bits = sorted.chunk_bits;
  i64 first = sorted.bounds[unit];
  const i64 last = sorted.bounds[unit + 1];
  const i64 first_chunk = (first + (i64{1} << bits) - 1) >> bits, last_chunk = last >> bits;
  if (first_chunk < last_chunk) {
    add_run<T>(plan, job, sorted.picks.numbers, first, first_chunk << bits, column, sums);
    first = last_chunk << bits;
  }
  add_run<T>(plan, job, sorted.picks.numbers, first, last, column, sums);
  if (first_chunk < last_chunk) {
    double totals[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) totals[k] = sums[k];
#pragma unroll 1
    for (i64 chunk = first_chunk; chunk < last_chunk; ++chunk) {
      const double* const partial = sorted.partials + sorted.partial_starts[chunk] + column;
#pragma unroll
      for (int k = 0; k < kCount; ++k) totals[k] += partial[k];
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] = Accumulator<T>(totals[k]);
  }
  Pack<T, kCount> pack;
#pragma unroll
  for (int k = 0; k < kCount; ++k) pack.items[k] = T(sums[k]);
  pack.store(target);
}

template <class T, int kCount>
JF_DEVICE T* target_of(const SumJob& job, i64 item, i64 row) {
  const i64 column = (item - row * job.packs_per_row.divisor) * kCount;
  return reinterpret_cast<T*>(job.target) + row * job.target_stride + column;
}

template <class T, int kCount>
JF_DEVICE void sum_rows(const SumPlan& plan, const Sorted& sorted, const SumJob& job, i64 first,
                        i64 last) {
  for (i64 item = first + lane_index(); item < last; item += kWarp) {
    const i64 row = job.packs_per_row.div(item);
    const i64 column = (item - row * job.packs_per_row.divisor) * kCount;
    T* const target = target_of<T, kCount>(job, item, row);
    sum_unit<T, kCount>(plan, sorted, job, job.first_unit + row, column, target);
  }
}

// Of a unit that is a segment. If it has one pick, its source is `shift` items further than its
// target. Otherwise it starts at item `-shift`.
struct Picked {
  i64 times, shift;
};

// Rows past the last segment fall to the unit after it, which has no picks.
template <class T, int kCount>
JF_DEVICE void sum_segments(const SumPlan& plan, const Sorted& sorted, const SumJob& job, i64 first,
                            i64 last) {
  const i64 packs = job.packs_per_row.divisor;
  Window<ItemStarts, Picked, 2 * kWarp> window({plan.unit_starts, packs}, plan.units + 1, last);
  for (i64 end; first < last; first = end) {
    end = window.stage(first, [&](i64 unit, i64 start) {
      const i64 bound = sorted.bounds[unit], times = sorted.bounds[unit + 1] - bound;
      const i64 source = times == 1 ? plan.pick_starts[sorted.picks.numbers[bound]] * packs : 0;
      return Picked{times, source - start};
    });
    if (end < last) end -= (end - first) % kWarp;
    for (i64 item = first + lane_index(); item < end; item += kWarp) {
      const int slot = window.slot_of(item);
      const Picked picked = window.note(slot);
      const i64 value = (item + picked.shift) * kCount;
      T* const target = target_of<T, kCount>(job, item, job.packs_per_row.div(item));
      if (picked.times > 1) {
        sum_unit<T, kCount>(plan, sorted, job, window.segment(slot), value, target);
        continue;
      }
      Pack<T, kCount> pack{};
      if (picked.times) pack.load(reinterpret_cast<const T*>(job.source) + value);
      pack.store(target);
    }
  }
}

template <bool kOfSegments>
JF_KERNEL sum_units_kernel(Faults faults, const __grid_constant__ SumPlan plan,
                           const __grid_constant__ Sorted sorted) {
  if (faults.earlier()) return;
  const auto sum = [&](const SumJob& job, i64 first, i64 last) {
    with_real(job.real, [&](auto real) {
      using T = decltype(real);
      constexpr int kPack = 16 / sizeof(T);
      if constexpr (kOfSegments) {
        if (job.packed) return sum_segments<T, kPack>(plan, sorted, job, first, last);
        sum_segments<T, 1>(plan, sorted, job, first, last);
      } else {
        if (job.packed) return sum_rows<T, kPack>(plan, sorted, job, first, last);
        sum_rows<T, 1>(plan, sorted, job, first, last);
      }
    });
  };
  if constexpr (kOfSegments) {
    const Spread& spread = plan.tiles.spread;
    const i64 last = min(spread.last() * Tiles::kItems, plan.first_job.items);
    sum(plan.first_job, spread.first() * Tiles::kItems, last);
  } else {
    plan.tiles.for_runs([&](i64 group, i64 first, i64 last) {
      const SumJob job = plan.jobs[group];
      sum(job, first, min(last, job.items));
    });
  }
}

// The picks of each job are sorted by one block, in shared memory, by a bitonic network. That is one
// launch, where a radix sort of all takes eight operations or more.
constexpr int kPickBits = 12, kMostPicks = 1 << kPickBits;

JF_KERNEL sort_jobs_kernel(Faults faults, const __grid_constant__ SumPlan plan, Picks picks) {
  struct Keys {
    u64 at[kMostPicks];
  };
  JF_SHARED(keys, Keys);
  if (faults.earlier()) return;
  for (i64 group = blockIdx.x; group < plan.tiles.groups; group += gridDim.x) {
    const i64 first = plan.jobs[group].first_pick;
    const int count = int(plan.jobs[group].picks), size = 1 << bit_width(max(count, 1) - 1);
    for (int k = threadIdx.x; k < size; k += kThreads) {
      keys.at[k] = k < count ? picks.units[first + k] << kPickBits | k : UINT64_MAX;
    }
    for (int run = 2; run <= size; run *= 2) {
      for (int gap = run / 2; gap; gap /= 2) {
        __syncthreads();
        for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
          const int low = 2 * pair - (pair & (gap - 1));
          const u64 a = keys.at[low], b = keys.at[low + gap];
          if ((a > b) == !(low & run)) keys.at[low] = b, keys.at[low + gap] = a;
        }
      }
    }
    __syncthreads();
    for (int k = threadIdx.x; k < count; k += kThreads) {
      picks.units[first + k] = keys.at[k] >> kPickBits;
      picks.numbers[first + k] = first + keys.at[k] % kMostPicks;
    }
  }
}

Picks sorted_by_unit(Device& device, const SumPlan& plan, const Picks& picks) {
  if (plan.tiles.groups == 1 || plan.most_picks > kMostPicks) {
    return sort_picks(device, picks, plan.picks, bit_width(max<i64>(plan.units - 1, 0)));
  }
  const int blocks = device.blocks_for(plan.tiles.groups * kThreads);
  device.launch(Checks::No, sort_jobs_kernel, blocks, plan, picks);
  return picks;
}

// Its jobs are on the host, and it has no tiles yet.
SumPlan describe_sums(Device& device, TensorList targets, TensorList sources) {
  SumPlan plan{};
  SumJob* const jobs = device.call.host_array<SumJob>(targets.size);
  for (i64 group = 0; group < targets.size; ++group) {
    const Tensor &target = targets[group], &source = sources[group];
    const DType real = real_part(target.dtype);
    const i64 size = bytes_of(real), bytes = target.rows ? target.row_bytes() : 0;
    const bool packed = word_bytes(uintptr_t(target.data), uintptr_t(source.data), bytes,
                                   target.stride_bytes(), source.stride_bytes()) == 16;
    const i64 packs = bytes / (packed ? 16 : size);
    jobs[group] = {target.data,
                   source.data,
                   target.stride_bytes() / size,
                   source.stride_bytes() / size,
                   bytes / size,
                   plan.units,
                   plan.picks,
                   source.rows,
                   target.rows * packs,
                   Divider(packs),
                   real,
                   packed};
    plan.units += bytes ? target.rows : 1;  // a target with no values may claim any number of rows
    plan.picks = saturating_add(plan.picks, source.rows);
    plan.most_picks = max(plan.most_picks, source.rows);
    plan.source_values += source.rows * (bytes / size);
  }
  plan.jobs = jobs;
  plan.first_job = jobs[0];
  return plan;
}

}  // namespace

SumPlan plan_sums(Device& device, TensorList targets, TensorList sources) {
  if (targets.size == 0) return {};
  SumPlan plan = describe_sums(device, targets, sources);
  plan.tiles = cut_tiles(device, targets.size, [&](i64 group) { return plan.jobs[group].items; });
  plan.jobs = device.upload(plan.jobs, targets.size);
  return plan;
}

void add_picks(Device& device, const SumPlan& plan, const Picks& picks) {
  if (plan.tiles.spread.items == 0) return;
  Sorted sorted{sorted_by_unit(device, plan, picks)};
  const i64 bound_count = plan.units + 2;
  i64* const bounds = device.scratch<i64>(bound_count);
  device.launch(Checks::No, find_bounds_kernel, device.blocks_for(bound_count), sorted.picks.units,
                plan.picks, bounds, bound_count);
  sorted.bounds = bounds;

  // Chunks of near the square root of all picks keep both of the serial sums short.
  sorted.chunk_bits = max(5, bit_width(plan.picks) / 2 - 2);
  sorted.chunks = plan.picks >> sorted.chunk_bits;
  if (sorted.chunks) {
    const i64 most = (plan.source_values >> sorted.chunk_bits) + 1;
    const PartialSize sizes{plan, sorted.picks.units, sorted.chunk_bits};
    sorted.partial_starts = prefix_sums(device, sizes, sorted.chunks);
    sorted.partials = device.scratch<double>(most);
    device.launch(Checks::No, partial_sums_kernel, device.blocks_for(most), plan, sorted);
  }
  const auto kernel = plan.unit_starts ? sum_units_kernel<true> : sum_units_kernel<false>;
  device.launch(Checks::No, kernel, plan.tiles.spread.blocks(), plan, sorted);
}

void add_segments(Device& device, const Segments& segments, const Tensor& starts, i64 count,
                  const Move& forward) {
  if (forward.source.numel() == 0) return;
  SumPlan plan = describe_sums(device, as_list(forward.source), as_list(forward.target));
  plan.tiles = {nullptr, 1, device.spread(ceil_div(plan.first_job.items, Tiles::kItems), 1)};
  plan.units = count ? (starts.rows - 1) / count : 0;
  plan.picks = count ? segments.count : 0;
  const bool groups = count > 1 && plan.picks;
  i64* const grouped = groups ? device.scratch<i64>(plan.units + 1) : nullptr;
  plan.unit_starts = groups ? grouped : starts.as<i64>();
  plan.pick_starts = segments.starts;
  const Picks picks{device.scratch<u64>(plan.picks), device.scratch<u64>(plan.picks)};
  if (plan.picks) {
    const Grouping grouping{starts.as<i64>(), grouped, plan.units, Divider(count)};
    const int blocks = device.blocks_for(max(plan.picks, groups ? plan.units : 0));
    device.launch(Checks::No, number_picks_kernel, blocks, segments, picks, grouping);
  }
  add_picks(device, plan, picks);
}

}  // namespace jf
