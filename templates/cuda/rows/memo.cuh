// Keeps a function's results for a group's first iterations of a loop, for later loops over the
// same range. A cell is only ever touched by one thread.
#pragma once

#include "cuda/rows/team.cuh"

namespace jf::teams {

// NaN stands for what is not kept, which saves a second shuffle. A true NaN is computed again.
template <class T>
class Memo {
 public:
  static constexpr int kSlots = 32 / sizeof(T);

  struct Cells {
    T at[kSlots][kBlock];
  };

  JF_DEVICE explicit Memo(Cells& cells) : cells_(cells) {}

  template <class Function>
  JF_DEVICE T compute(const Team& team, const Cursor& cursor, const Function& function) {
    const T value = function(cursor.index());
    keep(team, cursor.done, value);
    return value;
  }

  template <class Function>
  JF_DEVICE T recall(const Team& team, const Cursor& cursor, const Function& function) {
    const unsigned mask = mask_of_run(team.job().lane_bits);
    const T kept = __shfl_sync(mask, own(team, cursor.done), keeper(team, cursor.done));
    return kept == kept ? kept : compute(team, cursor, function);
  }

  template <class Function>
  JF_DEVICE T complete(const Team& team, const Cursor& cursor, const Function& function) {
    return recall(team, cursor, function);
  }

  // The next three are for a whole team, and give the `wanted` turns of a round.
  template <int kTurns, class Function>
  JF_DEVICE Row<T, kTurns> compute(const Team& team, const Round<kTurns>& round,
                                   const Row<bool, kTurns>& wanted, const Function& function) {
    if (!team.has_any(wanted)) return {};
    const Row<T, kTurns> values = function(SomeTurns<kTurns>{round, wanted});
    JF_EACH(u, kTurns) if (wanted[u]) keep(team, round.done + u, values[u]);
    return values;
  }

  // For a loop that may be the first to need them.
  template <int kTurns, class Function>
  JF_DEVICE Row<T, kTurns> complete(const Team& team, const Round<kTurns>& round,
                                    const Row<bool, kTurns>& wanted, const Function& function) {
    Row<bool, kTurns> missing;
    Row<T, kTurns> values = find(team, round, wanted, missing);
    const Row<T, kTurns> computed = compute(team, round, missing, function);
    JF_EACH(u, kTurns) if (missing[u]) values[u] = computed[u];
    return values;
  }

  // Few are missing after an earlier loop, so those are computed a turn at a time, in less code.
  template <int kTurns, class Function>
  JF_DEVICE Row<T, kTurns> recall(const Team& team, const Round<kTurns>& round,
                                  const Row<bool, kTurns>& wanted, const Function& function) {
    Row<bool, kTurns> missing;
    Row<T, kTurns> values = find(team, round, wanted, missing);
    if (kTurns > 1 && !team.has_any(missing)) return values;
    Round<1> single{round.first, round.left, round.group, round.stride, round.done};
    JF_ROLLED for (int turn = 0; turn < kTurns; ++turn, single.advance()) {
      Row<bool, 1> lacks{};
      JF_EACH(u, kTurns) lacks[0] |= u == turn && missing[u];
      const T value = compute(team, single, lacks, function)[0];
      JF_EACH(u, kTurns) values[u] = u == turn && missing[u] ? value : values[u];
    }
    return values;
  }

 private:
  template <int kTurns>
  JF_DEVICE Row<T, kTurns> find(const Team& team, const Round<kTurns>& round,
                                const Row<bool, kTurns>& wanted, Row<bool, kTurns>& missing) const {
    Row<T, kTurns> values;
    JF_EACH(u, kTurns) values[u] = own(team, round.done + u);
    if (team.is_warp()) {
      JF_EACH(u, kTurns)
      values[u] = __shfl_sync(kAllLanes, values[u], keeper(team, round.done + u));
    } else {
      JF_EACH(u, kTurns)
      values[u] = __shfl_sync(team.mask(), values[u], keeper(team, round.done + u));
    }
    JF_EACH(u, kTurns) missing[u] = wanted[u] && values[u] != values[u];
    return values;
  }

  // `number` counts the group's iterations.
  JF_DEVICE void keep(const Team& team, int number, T value) {
    const int bits = team.job().lane_bits, slot = number >> bits;
    if (slot < kSlots && number == (slot << bits) + team.lane()) {
      cells_.at[slot][threadIdx.x] = value;
      kept_ |= 1u << slot;
    }
  }

  // What this thread has in that iteration's slot, and the lane whose value is the iteration's.
  JF_DEVICE T own(const Team& team, int number) const {
    const int slot = number >> team.job().lane_bits;
    return slot < kSlots && (kept_ >> slot & 1) ? cells_.at[slot][threadIdx.x] : T(NAN);
  }

  JF_DEVICE static int keeper(const Team& team, int number) {
    return lane_index() - team.lane() + (number & ((1 << team.job().lane_bits) - 1));
  }

  Cells& cells_;
  unsigned kept_ = 0;
};

#define JF_MEMO(name, T)                                      \
  JF_SHARED(name##cells, typename jf::teams::Memo<T>::Cells); \
  jf::teams::Memo<T> name(name##cells)

}  // namespace jf::teams
