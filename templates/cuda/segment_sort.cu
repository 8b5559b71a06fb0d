// All segments are sorted at once, by a radix sort on the segment's number above the key, so their
// lengths have no bearing on the balance. A small limit needs no sort: a warp keeps the best keys.
#include "cuda/segment_sort.cuh"

#include "cuda/sums.cuh"

namespace jf {
namespace {

constexpr i64 kPiece = 4096;  // of a longer segment, each piece of so many keys has its own warp

struct ReadKey {
  i64 element;
  template <class T>
  JF_INLINE i64 operator()(const T* keys) const {
    return sort_key(keys[element]);
  }
};

struct SortJob {
  Array<float, int64_t, int32_t, Half, BFloat16, double, int16_t, int8_t, uint8_t> keys;
  IndexArray starts;
  i64 segments, elements, limit, slots, flip;
  i64 *order, *positions;
  int key_bits;

  JF_DEVICE i64 key(i64 element) const { return keys.visit(ReadKey{element}) ^ flip; }

  // Where a segment starts.
  JF_DEVICE i64 operator[](i64 segment) const {
    return starts.present ? starts[segment] : segment * elements;
  }

  // -1 before the first segment, and `segments` after the last.
  JF_DEVICE i64 segment_of(i64 element) const {
    return element < (*this)[0] ? -1 : last_at_most(*this, 0, segments, element);
  }

  JF_DEVICE void fill(i64 slot, i64 element, i64 start) const {
    if (order) order[slot] = element;
    if (positions) positions[slot] = element < 0 ? -1 : element - start;
  }
};

enum class By { Key, Segment, Both };

// The sort runs even after a failure, so every entry is written.
JF_KERNEL sort_keys_kernel(Faults faults, SortJob job, Picks picks, By by) {
  const bool failed = faults.earlier();
  for (i64 j = thread_index(); j < job.elements; j += grid_threads()) {
    const i64 element = by == By::Segment ? picks.numbers[j] : j;
    u64 unit = 0;
    if (!failed && by != By::Key) unit = job.segment_of(element) + 1;
    if (by == By::Both) unit <<= job.key_bits;
    if (!failed && by != By::Segment) unit += job.key(element) + (u64{1} << (job.key_bits - 1));
    picks.units[j] = unit;
    picks.numbers[j] = element;
  }
}

JF_KERNEL fill_slots_kernel(Faults faults, SortJob job, const u64* sorted) {
  if (faults.earlier()) return;
  for (i64 slot = thread_index(); slot < job.slots; slot += grid_threads()) {
    const i64 segment = job.limit < 0 ? job.segment_of(slot) : slot / job.limit;
    if (!below(segment, job.segments)) {
      job.fill(slot, -1, 0);
      continue;
    }
    const i64 start = job[segment];
    const i64 at = job.limit < 0 ? slot : start + slot - segment * job.limit;
    job.fill(slot, at < job[segment + 1] ? i64(sorted[at]) : -1, start);
  }
}

// Lane k has the k-th of the elements that the warp has been offered, or -1. Among equal keys, the
// elements must be offered in ascending order.
struct Best {
  const SortJob& job;
  i64 key = 0, element = -1;

  // Each lane offers one element, or -1.
  JF_DEVICE void offer(i64 offered) {
    const i64 own = offered < 0 ? 0 : job.key(offered);
    const int last = job.limit - 1;
    const i64 worst = __shfl_sync(kAllLanes, key, last);
    const bool full = __shfl_sync(kAllLanes, element, last) >= 0;
    unsigned better = __ballot_sync(kAllLanes, offered >= 0 && (!full || own < worst));
    for (; better; better &= better - 1) {
      const int lane = __ffs(better) - 1;
      const i64 new_key = __shfl_sync(kAllLanes, own, lane);
      const i64 new_element = __shfl_sync(kAllLanes, offered, lane);
      const int place = __popc(__ballot_sync(kAllLanes, element >= 0 && key <= new_key));
      const i64 lower_key = __shfl_up_sync(kAllLanes, key, 1);
      const i64 lower_element = __shfl_up_sync(kAllLanes, element, 1);
      if (lane_index() < place) continue;
      key = lane_index() == place ? new_key : lower_key;
      element = lane_index() == place ? new_element : lower_element;
    }
  }

  JF_DEVICE void offer_range(i64 first, i64 last) {
    for (; first < last; first += kWarp) {
      offer(first + lane_index() < last ? first + lane_index() : -1);
    }
  }
};

// Piece p begins at element (p + 1) * kPiece, and ends with that element's segment at the latest.
JF_KERNEL best_of_pieces_kernel(Faults faults, SortJob job, Spread pieces, i64* candidates) {
  if (faults.earlier()) return;
  for (i64 piece = pieces.first(); piece < pieces.last(); ++piece) {
    const i64 first = (piece + 1) * kPiece, segment = job.segment_of(first);
    if (!below(segment, job.segments) || job[segment + 1] - job[segment] <= kPiece) continue;
    Best best{job};
    best.offer_range(first, min(first + kPiece, job[segment + 1]));
    if (lane_index() < job.limit) candidates[piece * job.limit + lane_index()] = best.element;
  }
}

JF_KERNEL best_of_segments_kernel(Faults faults, SortJob job, Spread segments,
                                  const i64* candidates) {
  if (faults.earlier()) return;
  for (i64 segment = segments.first(); segment < segments.last(); ++segment) {
    const i64 start = job[segment], end = job[segment + 1];
    Best best{job};
    if (end - start <= kPiece) {
      best.offer_range(start, end);
    } else {
      best.offer_range(start, (start / kPiece + 1) * kPiece);
      const i64 last = (end - 1) / kPiece * job.limit;
      for (i64 first = start / kPiece * job.limit; first < last; first += kWarp) {
        best.offer(first + lane_index() < last ? candidates[first + lane_index()] : -1);
      }
    }
    if (lane_index() < job.limit) job.fill(segment * job.limit + lane_index(), best.element, start);
  }
}

void select_best(Device& device, const SortJob& job) {
  const Spread pieces = device.spread(max<i64>(job.elements - 1, 0) / kPiece, 1);
  const Spread segments = device.spread(job.segments, 1);
  i64* const candidates = device.scratch<i64>(pieces.items * job.limit);
  if (pieces.items) {
    device.launch(Checks::No, best_of_pieces_kernel, pieces.blocks(), job, pieces, candidates);
  }
  device.launch(Checks::No, best_of_segments_kernel, segments.blocks(), job, segments, candidates);
}

// An item is one word of a slot's row.
template <bool kReturns>
JF_KERNEL move_slots_kernel(Faults faults, const i64* order, char* target, const char* source,
                            i64 items, Divider words_per_row, int word_bytes) {
  if (faults.earlier()) return;
  with_word(word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    Word* const to = reinterpret_cast<Word*>(target);
    const Word* const from = reinterpret_cast<const Word*>(source);
    for (i64 item = thread_index(); item < items; item += grid_threads()) {
      const i64 slot = words_per_row.div(item), row = order[slot];
      const i64 other = item + (row - slot) * i64(words_per_row.divisor);
      if (row >= 0) {
        to[kReturns ? other : item] = from[kReturns ? item : other];
      } else if (!kReturns) {
        to[item] = zero;
      }
    }
  });
}

template <bool kReturns>
void move_slots(Device& device, const Tensor& order, const Move& move) {
  if (move.target.numel() == 0 || order.numel() == 0) return;
  const i64 bytes = move.target.row_bytes();
  const int word = word_bytes(uintptr_t(move.target.data), uintptr_t(move.source.data), bytes);
  const i64 items = order.numel() * (bytes / word);
  const Tensor& to = kReturns ? move.source : move.target;
  const Tensor& from = kReturns ? move.target : move.source;
  device.launch(Checks::No, move_slots_kernel<kReturns>, device.blocks_for(items), order.as<i64>(),
                to.data, from.data, items, Divider(bytes / word), word);
}

}  // namespace

void segment_sort(Device& device, const SegmentSort& sort) {
  const i64 elements = sort.keys.numel(), slots = sort.slots();
  if (slots == 0) return;
  if (sort.segments == 0 || elements == 0) {
    for (const Tensor* output : {&sort.order, &sort.positions}) {
      if (output->present) device.fill(output->data, 0xff, slots * sizeof(i64));
    }
    return;
  }
  const int key_bits = 8 * bytes_of(sort.keys.dtype), segment_bits = bit_width(sort.segments + 1);
  const SortJob job{sort.keys,
                    sort.starts,
                    sort.segments,
                    elements,
                    sort.limit,
                    slots,
                    -i64(sort.descending),
                    sort.order.as<i64>(),
                    sort.positions.as<i64>(),
                    key_bits};
  if (0 < sort.limit && sort.limit <= kWarp) return select_best(device, job);

  Picks picks{device.scratch<u64>(elements), device.scratch<u64>(elements)};
  const auto sort_by = [&](By by, int bits) {
    device.launch(Checks::No, sort_keys_kernel, device.blocks_for(elements), job, picks, by);
    picks = sort_picks(device, picks, elements, bits);
  };
  if (sort.starts.present && key_bits + segment_bits <= 64) {
    sort_by(By::Both, key_bits + segment_bits);
  } else {
    sort_by(By::Key, key_bits);
    if (sort.starts.present) sort_by(By::Segment, segment_bits);
  }
  device.launch(Checks::No, fill_slots_kernel, device.blocks_for(slots), job, picks.numbers);
}

void take_rows(Device& device, const Tensor& order, const Move& move) {
  move_slots<false>(device, order, move);
}

void return_rows(Device& device, const Tensor& order, const Move& move) {
  device.fill(move.source.data, 0, move.source.rows * move.source.row_bytes());
  move_slots<true>(device, order, move);
}

}  // namespace jf
