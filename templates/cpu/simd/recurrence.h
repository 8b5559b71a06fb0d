// Runs the outer iterations of a recurrence, one at a time or in several slots that advance
// together. codegen/jagforge/kernel/recurrence.py has the terms. See target.h.
//
// A slot whose iteration has ended takes the next, so skewed bags keep the products full. A row's
// arithmetic does not depend on its slot or on its neighbours.

template <int kCells>
class Recurrence {
 public:
  // Four bands of a product, which then reads its matrix from the L1 cache three times in four.
  static constexpr int kMostSlots = 24;

  // The worker's tables from `table` on are for the slots, and then for each matrix.
  JF_INLINE Recurrence(Worker& worker, int table, std::initializer_list<Cell> cells)
      : worker_(worker),
        table_(table),
        next_table_(table + 1),
        cells_(cells.begin(), sizeof(Real), 64) {}

  template <class Tensor, class Factor = products::Factor<std::conditional_t<true, Real, Tensor>>>
  JF_INLINE Factor matrix(const Tensor& tensor, i64 first, i64 rows, i64 columns) {
    Real* const room = worker_.table<Real>(next_table_++, 0, Factor::room(rows, columns)).data;
    const auto line = [&](i64 row, i64 from, i64 count, Real* to) JF_LAMBDA {
      for_parts(0, count, [&](Part lanes) JF_LAMBDA {
        store(Table<Real>{to, 0}, lanes, tensor.load(first + row * columns + from, lanes));
      });
    };
    return Factor(kMultiplier, room, rows, columns, line);
  }

  template <bool kTogether, bool kReverse, class Begin, class End, class Iterate>
  JF_INLINE void run(const Begin& begin, const End& end, const Iterate& iterate) {
    constexpr int kMost = kTogether ? kMostSlots : 1;
    // A first claim is a quarter of a thread's share.
    const int most = kTogether ? int(jf::min<i64>(4 * (worker_.last - worker_.first), kMost)) : 1;
    const i64 stride = cells_.starts[kCells];
    char* const memory = worker_.table<char>(table_, 0, saturating_mul(stride, most)).data;
    Slots<kMost, kReverse> slots{{&cells_, memory, false}, stride, 0};
    for (i64 next = worker_.first; next < worker_.last || slots.count;) {
      while (slots.count < most && next < worker_.last) {
        auto& own = slots.own[slots.count];
        own = {next, 0, kNoRange};
        begin(slots[slots.count]);
        slots.count += own.left != kNoRange;
        if (++next == worker_.last && worker_.take_more()) next = worker_.first;
      }
      u64 steps = slots.count ? UINT64_MAX : 0;
      for (int at = 0; at < jf::min(slots.count, kMost); ++at)
        steps = jf::min(steps, slots.own[at].left);
      for (; steps; --steps) iterate(slots), slots.advance();
      for (int at = jf::min(slots.count, kMost) - 1; at >= 0; --at) {
        if (slots.own[at].left) continue;
        end(slots[at]);
        if (at == --slots.count || !kTogether) continue;
        slots.own[at] = slots.own[slots.count];
        memcpy(memory + at * stride, memory + slots.count * stride, stride);
      }
    }
  }

 private:
  static constexpr u64 kNoRange = UINT64_MAX;  // `begin` has found no iteration at this number

  struct Progress {
    i64 iteration, time;
    u64 left;
  };

  struct Memory {
    const Cells<kCells>* cells;
    char* data;
    bool flipped;

    template <class T>
    JF_INLINE Table<T> before(int cell) const {
      return {reinterpret_cast<T*>(data + cells->start(cell, flipped)), 0};
    }
    template <class T>
    JF_INLINE Table<T> after(int cell) const {
      return {reinterpret_cast<T*>(data + cells->start(cell, !flipped)), 0};
    }
    template <class T>
    JF_INLINE Table<T> kept(int cell) const {
      return {reinterpret_cast<T*>(data + cells->starts[cell]), 0};
    }
  };

  template <bool kTogether, bool kReverse>
  struct Slot : Memory {
    i64 iteration, time;
    Progress* own;

    JF_INLINE void run(i64 start, i64 stop) const {
      own->left = start < stop ? jf::min(u64(stop) - u64(start), kNoRange - 1) : 0;
      own->time = kReverse ? wrapping_sub<i64>(stop, 1) : start;
    }

    JF_INLINE i64 later() const { return own->left > 1 ? time + (kReverse ? -1 : 1) : time; }

    // The processor follows one bag by itself, but not many.
    template <class T>
    JF_INLINE void prefetch(const Floats<T>& tensor, i64 start, i64 width) const {
      if constexpr (kTogether) tensor.prefetch(start, width);
    }
    template <class... Ts>
    JF_INLINE void prefetch(const Array<Ts...>&, i64, i64) const {}
  };

  template <int kMost, bool kReverse>
  struct Slots : Memory {
    i64 stride;
    int count;
    Progress own[kMost];

    JF_INLINE Slot<(kMost > 1), kReverse> operator[](int at) {
      at = kMost > 1 ? at : 0;
      const Memory memory{this->cells, this->data + at * stride, this->flipped};
      return {memory, own[at].iteration, own[at].time, own + at};
    }

    template <class Phase>
    JF_INLINE void each(const Phase& phase) {
      for (int at = 0; at < (kMost > 1 ? count : 1); ++at) phase((*this)[at]);
    }

    template <class Factor>
    JF_INLINE void multiply(const Factor& matrix, Table<Real> left, Table<Real> result) const {
      matrix.multiply(result.data, left.data, stride / sizeof(Real), count);
    }

    JF_INLINE void advance() {
      this->flipped = !this->flipped;
      for (int at = 0; at < (kMost > 1 ? count : 1); ++at) {
        --own[at].left, own[at].time = wrapping_add<i64>(own[at].time, kReverse ? -1 : 1);
      }
    }
  };

  Worker& worker_;
  const int table_;
  int next_table_;
  const Cells<kCells> cells_;
};
