// One launch pairs the keys with their positions, CUB sorts the pairs, and one more finds the runs.
#include "cuda/distinct.cuh"

#include "cuda/relay.cuh"
#include "cuda/sort.cuh"

namespace jf {
namespace {

// A unit is a key's distance from `least`. The sort runs after a failure too, when the keys may
// never have been written, so it then gets zeros.
JF_KERNEL pair_keys_kernel(Faults faults, AnyKeys keys, u64 least, i64 size, Picks picks) {
  const bool failed = faults.earlier();
  for (i64 j = thread_index(); j < size; j += grid_threads()) {
    picks.units[j] = failed ? 0 : u64(keys[j]) - least;
    picks.numbers[j] = j;
  }
}

struct RunsJob {
  Spread spread;
  Picks sorted;
  u64 least;
  i64 *count, *values, *starts, *order;
  Atomic* relay;

  JF_DEVICE bool starts_a_run(i64 j) const {
    return j == 0 || sorted.units[j] != sorted.units[j - 1];
  }
};

// Each position that starts no run fills one of the entries past the count, from the last one down.
// So no thread needs the count itself.
JF_KERNEL find_runs_kernel(Faults faults, RunsJob job) {
  if (faults.earlier()) return;
  const Relay relay(job.relay);
  const i64 size = job.spread.items;
  const i64 first = job.spread.first(relay.warp()), last = job.spread.last(relay.warp());
  i64 own = 0;
  for (i64 j = first + lane_index(); j < last; j += kWarp) {
    own += job.starts_a_run(j);
    job.order[j] = job.sorted.numbers[j];
  }
  i64 runs = relay.before<0>(own, Added{});
  for (i64 round = first; round < last; round += kWarp) {
    const i64 j = round + lane_index();
    const bool is_first = j < last && job.starts_a_run(j);
    const unsigned firsts = __ballot_sync(kAllLanes, is_first);
    const i64 before = runs + lanes_before(firsts);
    if (j < last) {
      const i64 at = is_first ? before : size - 1 - (j - before);
      job.values[at] = is_first ? job.sorted.units[j] + job.least : 0;
      job.starts[at] = is_first ? j : size;
    }
    runs += __popc(firsts);
  }
  if (!relay.is_last_thread()) return;
  *job.count = runs;
  job.starts[size] = size;
}

}  // namespace

void distinct(Device& device, const Distinct& groups) {
  const i64 size = groups.keys.numel();
  const bool is_bounded = groups.bound >= 0;
  const int width = 8 * bytes_of(groups.keys.dtype);
  const int bits = is_bounded ? min(bit_width(max<i64>(groups.bound - 1, 0)), width) : width;
  const u64 least = !is_bounded && groups.keys.fits(-1) ? ~u64{0} << (width - 1) : 0;
  const Spread spread = size <= 8 * kThreads
                            ? device.spread(size, kWarp, kWarps)
                            : device.spread(size, 2 * kWarp, Relay::kMostBlocks * kWarps);
  // Before the first launch, which may have to send something anyway.
  Atomic* const relay = Relay::words_for(device, spread.blocks(), 1);

  const Picks picks{device.scratch<u64>(size), device.scratch<u64>(size)};
  if (size) {
    device.launch(Checks::No, pair_keys_kernel, device.blocks_for(size), AnyKeys(groups.keys),
                  least, size, picks);
  }
  const RunsJob job{spread,
                    sort_picks(device, picks, size, bits),
                    least,
                    groups.count.as<i64>(),
                    groups.values.as<i64>(),
                    groups.starts.as<i64>(),
                    groups.order.as<i64>(),
                    relay};
  device.launch(Checks::No, find_runs_kernel, spread.blocks(), job);
}

}  // namespace jf
