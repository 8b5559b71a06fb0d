// Loads and stores of one target's vectors, in tensors and in tables. See target.h.

template <class T>
using Unaligned = typename VectorOf<T>::Unaligned;

// Lanes past the end of a Part fall into the table's padding.
template <class Lanes>
JF_INLINE Vec load(Table<Real> table, Lanes lanes) {
  // What is there may be subnormal, and so slow to compute with.
  return within(lanes, *reinterpret_cast<const Unaligned<Real>*>(&table[lanes.at]), Vec{});
}

template <class Lanes>
JF_INLINE void store(Table<Real> table, Lanes lanes, Vec value) {
  *reinterpret_cast<Unaligned<Real>*>(&table[lanes.at]) = value;
}

#if JF_TUNED

JF_INLINE Vec widen(Vec x, const float*) { return x; }
JF_INLINE Vec narrow(Vec x, float*) { return x; }

JF_INLINE Vec widen(Halves x, const Half*) {
  Vec result;
#if JF_X86
  asm("vcvtph2ps %1, %0" : "=v"(result) : JF_VECTOR_OR_MEMORY(x));
#else
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = bit_cast<Half>(uint16_t(x[lane]));
#endif
  return result;
}

JF_INLINE Halves narrow(Vec x, Half*) {
  Halves result;
#if JF_X86
  asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));  // to nearest, ties to even
#else
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = Half(x[lane]).bits;
#endif
  return result;
}

JF_INLINE Vec widen(Halves x, const BFloat16*) {
  Bits wide;
#if JF_X86  // g++ 12 would convert the two halves apart
  asm("vpmovzxwd %1, %0" : "=v"(wide) : JF_VECTOR_OR_MEMORY(x));
#else
  wide = __builtin_convertvector(x, Bits);
#endif
  return Vec(wide << 16);
}

JF_INLINE Halves narrow(Vec x, BFloat16*) {
  const Bits all = Bits(x), rounded = (all + 0x7fff + (all >> 16 & 1)) >> 16;
  return __builtin_convertvector(x != x ? Bits{} + 0x7fc0 : rounded, Halves);
}

// What the elements of a tensor are as lanes.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, uint16_t, T>;

template <class T>
JF_INLINE auto read(const T* from, Whole) {
  return typename VectorOf<T>::Aligned(*reinterpret_cast<const Unaligned<T>*>(from));
}

// These touch no memory past the part, and give zeros there.
#if JF_X86 && JF_WIDTH == 64
JF_INLINE Vec read(const float* from, Part lanes) {
  Vec result;
  asm("vmovups %1, %0%{%2%}%{z%}"
      : "=v"(result)
      : "m"(*reinterpret_cast<const Unaligned<float>*>(from)),
        "Yk"(uint16_t((1 << lanes.count) - 1)));
  return result;
}

JF_INLINE Halves read(const uint16_t* from, Part lanes) {
  Halves result;
  asm("vmovdqu16 %1, %0%{%2%}%{z%}"
      : "=v"(result)
      : "m"(*reinterpret_cast<const Unaligned<uint16_t>*>(from)),
        "Yk"(uint16_t((1 << lanes.count) - 1)));
  return result;
}
#elif JF_X86
JF_INLINE Vec read(const float* from, Part lanes) {
  Vec result;
  asm("vmaskmovps %1, %2, %0"
      : "=x"(result)
      : "m"(*reinterpret_cast<const Unaligned<float>*>(from)), "x"(lanes.mask));
  return result;
}

// A mask can only choose pairs, so the last element is read by itself.
JF_INLINE Halves read(const uint16_t* from, Part lanes) {
  const Halves lane = {0, 1, 2, 3, 4, 5, 6, 7};
  Halves pairs;
  asm("vmaskmovps %1, %2, %0"
      : "=x"(pairs)
      : "m"(*reinterpret_cast<const Unaligned<uint16_t>*>(from)),
        "x"(lane < uint16_t(lanes.count & ~1)));
  return pairs | ((Halves{} + from[lanes.count - 1]) & Halves(lane == uint16_t(lanes.count - 1)));
}
#else
template <class T>
JF_INLINE auto read(const T* from, Part lanes) {
  typename VectorOf<T>::Aligned result = {};
  for (int lane = 0; lane < lanes.count; ++lane) result[lane] = from[lane];
  return result;
}
#endif

template <class T, class Lanes>
JF_INLINE void write(T* to, Whole, Lanes value) {
  *reinterpret_cast<Unaligned<T>*>(to) = value;
}

#if JF_X86 && JF_WIDTH == 64
JF_INLINE void write(float* to, Part lanes, Vec value) {
  asm("vmovups %1, %0%{%2%}"
      : "+m"(*reinterpret_cast<Unaligned<float>*>(to))
      : "v"(value), "Yk"(uint16_t((1 << lanes.count) - 1)));
}

JF_INLINE void write(uint16_t* to, Part lanes, Halves value) {
  asm("vmovdqu16 %1, %0%{%2%}"
      : "+m"(*reinterpret_cast<Unaligned<uint16_t>*>(to))
      : "v"(value), "Yk"(uint16_t((1 << lanes.count) - 1)));
}
#else
// In pieces of a power of two: a masked store takes longer on some processors.
template <class T, class Lanes>
JF_INLINE void write(T* to, Part lanes, Lanes value) {
  constexpr int kCount = sizeof(value) / sizeof(T);
  if (lanes.count & kCount) return void(memcpy(to, &value, sizeof(value)));
  if constexpr (kCount == 2) {
    if (lanes.count & 1) *to = value[0];
  } else {
    typedef T Narrow __attribute__((vector_size(sizeof(value) / 2)));
    Narrow halves[2];
    memcpy(halves, &value, sizeof(value));
    if (lanes.count & kCount / 2) {
      memcpy(to, halves, sizeof(Narrow));
      to += kCount / 2, halves[0] = halves[1];
    }
    write(to, Part{0, lanes.count & (kCount / 2 - 1), {}}, halves[0]);
  }
}
#endif

#endif

// A row of bools, as 0 and 1.
JF_INLINE Vec load(const Array<bool>& flags, i64 row, Whole lanes) {
  const auto bytes = *reinterpret_cast<const Unaligned<int8_t>*>(flags.data + row + lanes.at);
  return __builtin_convertvector(bytes, Mask) != 0 ? splat(1) : splat(0);
}

JF_INLINE Vec load(const Array<bool>& flags, i64 row, Part lanes) {
  if (row + lanes.at + kLanes <= flags.extent) return load(flags, row, Whole{lanes.at});
  Vec result = {};
  for (int lane = 0; lane < lanes.count; ++lane) result[lane] = flags[row + lanes.at + lane];
  return result;
}

template <int kLines>
JF_INLINE void prefetch_lines(uintptr_t begin) {
  JF_UNROLL for (int line = 0; line < kLines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(begin + 64 * line));
  }
}

// A tensor of floats whose elements are of type T. Lanes count from `row`, a position in it.
template <class T>
struct Floats {
  T* data;
  bool present;
  bool is_large = false;

  JF_INLINE Floats(T* data, bool present) : data(data), present(present) {}
  JF_INLINE Floats(const Tensor& tensor) : Floats(tensor.as<T>(), tensor.present) {
    is_large = tensor.numel() * i64(sizeof(T)) >= kStreamedBytes;
  }

  JF_INLINE double operator[](i64 at) const {
#if JF_X86
    if constexpr (std::is_same_v<T, Half>) return widen(Halves{data[at].bits}, data)[0];
#endif
    return float(data[at]);
  }

  JF_INLINE void store(i64 at, double value) const { data[at] = T(value); }

#if JF_TUNED
  template <class Lanes>
  JF_INLINE Vec load(i64 row, Lanes lanes) const {
    return widen(read(reinterpret_cast<const Stored<T>*>(data + row) + lanes.at, lanes), data);
  }

  JF_INLINE Vec load(i64 row, InRun lanes) const {
    const Stored<T>* const run = reinterpret_cast<const Stored<T>*>(data + row) + lanes.run;
    return widen(read(run + lanes.offset, lanes), data);
  }

  template <class Lanes>
  JF_INLINE void store(i64 row, Lanes lanes, Vec value) const {
    write(reinterpret_cast<Stored<T>*>(data + row) + lanes.at, lanes, narrow(value, data));
  }

  // For a loop that writes the whole row. If that fills cache lines of a large tensor, it is
  // streamed: see cpu/streams.h.
  template <class Lanes>
  JF_INLINE void store_in_row(i64 row, i64 width, Lanes lanes, Vec value) const {
    const auto elements = narrow(value, data);
    Stored<T>* const to = reinterpret_cast<Stored<T>*>(data + row) + lanes.at;
#if JF_X86 && !defined(JF_SANITIZED)
    if constexpr (std::is_same_v<Lanes, Whole>) {
      if (is_large & ((address(row) | width * sizeof(T)) % 64 == 0)) {
        asm("vmovntdq %1, %0" : "=m"(*reinterpret_cast<Unaligned<Stored<T>>*>(to)) : "v"(elements));
        return;
      }
    }
#endif
    write(to, lanes, elements);
  }
#endif

  // The start of a row; the processor follows a long one by itself. Any position will do.
  JF_INLINE void prefetch(u64 row, i64 width) const {
    const i64 bytes = width * sizeof(T);
    const uintptr_t begin = address(row);
    prefetch_lines<2>(begin);
    if (bytes > 128) prefetch_lines<2>(begin + 128);
    if (bytes > 256) prefetch_lines<4>(begin + 256);
  }

  template <int kVectors>
  JF_INLINE void prefetch(u64 row, Block<kVectors> block) const {
    JF_UNROLL for (i64 run : block.runs) {
      prefetch_lines<(kVectors / 2 * kLanes * sizeof(T) + 63) / 64>(address(row + run));
    }
  }

  JF_INLINE void prefetch(u64 row, SmallBlock block) const {
    prefetch_lines<1>(address(row + block.lanes.at));
  }

 private:
  JF_INLINE uintptr_t address(u64 at) const { return uintptr_t(data) + at * sizeof(T); }
};

// One whose dtype is told at run time.
template <>
struct Floats<AnyFloat> {
  char* data;
  i64 extent;
  DType dtype;
  bool present;

  template <class TensorOrArray>
  JF_INLINE Floats(const TensorOrArray& tensor)
      : data(tensor.data),
        extent(extent_of(tensor)),
        dtype(tensor.dtype),
        present(tensor.present) {}

  JF_INLINE double operator[](i64 at) const {
    if (JF_LIKELY(dtype == dtype_of<Real>())) return reinterpret_cast<const Real*>(data)[at];
#if JF_TUNED  // with no call, which would cost the loop around it its registers
    if (dtype == DType::Float64) return reinterpret_cast<const double*>(data)[at];
    const Halves bits = {reinterpret_cast<const uint16_t*>(data)[at]};
    if (dtype == DType::Float16) return widen(bits, static_cast<Half*>(nullptr))[0];
    return bit_cast<BFloat16>(uint16_t(bits[0]));
#else
    return read_float(data, dtype, at);
#endif
  }

  JF_INLINE void store(i64 at, double value) const {
    if (dtype != dtype_of<Real>()) return write_float(data, dtype, at, value);
    reinterpret_cast<Real*>(data)[at] = Real(value);
  }

  template <class Lanes>
  JF_INLINE void store_in_row(i64 row, i64, Lanes lanes, Vec value) const {
    store(row, lanes, value);
  }

#if JF_TUNED  // no row is float64 here
  template <class Lanes>
  JF_INLINE Vec load(i64 row, Lanes lanes) const {
    if (dtype == DType::Float32) return as<float>().load(row, lanes);
    const Halves bits = read(reinterpret_cast<const uint16_t*>(data) + row + lanes.at, lanes);
    return dtype == DType::Float16 ? widen(bits, static_cast<Half*>(nullptr))
                                   : widen(bits, static_cast<BFloat16*>(nullptr));
  }

  template <class Lanes>
  JF_INLINE void store(i64 row, Lanes lanes, Vec value) const {
    if (dtype == DType::Float32) return as<float>().store(row, lanes, value);
    write(reinterpret_cast<uint16_t*>(data) + row + lanes.at, lanes,
          dtype == DType::Float16 ? narrow(value, static_cast<Half*>(nullptr))
                                  : narrow(value, static_cast<BFloat16*>(nullptr)));
  }

  template <class Extent>
  JF_INLINE void prefetch(u64 row, Extent extent) const {
    dtype == DType::Float32 ? as<float>().prefetch(row, extent) : as<Half>().prefetch(row, extent);
  }

 private:
  template <class T>
  JF_INLINE Floats<T> as() const {
    return {reinterpret_cast<T*>(data), present};
  }
#else
  JF_INLINE Vec load(i64 row, Part lanes) const {
    if (is_whole<Real>(lanes)) return *at<Real>(row + lanes.at);
    if (is_whole<float>(lanes)) return __builtin_convertvector(*at<float>(row + lanes.at), Vec);
    return convert_from(data, dtype, row + lanes.at, lanes.count);
  }

  JF_INLINE void store(i64 row, Part lanes, Vec value) const {
    if (is_whole<Real>(lanes)) {
      *at<Real>(row + lanes.at) = value;
    } else if (is_whole<float>(lanes)) {
      *at<float>(row + lanes.at) = __builtin_convertvector(value, VectorOf<float>::Aligned);
    } else {
      convert_to(data, dtype, row + lanes.at, lanes.count, value);
    }
  }

  JF_INLINE void prefetch(u64 row, i64) const {
    prefetch_lines<2>(uintptr_t(data) + row * (dtype == DType::Float64 ? 8 : 4));
  }
  JF_INLINE void prefetch(u64 row, SmallBlock block) const { prefetch(row + block.lanes.at, 0); }

 private:
  template <class T>
  JF_INLINE bool is_whole(Part lanes) const {
    return (lanes.count == kLanes) & (dtype == dtype_of<T>());
  }

  template <class T>
  JF_INLINE Unaligned<T>* at(i64 position) const {
    return reinterpret_cast<Unaligned<T>*>(data + position * sizeof(T));
  }

  [[gnu::noinline]] static Vec convert_from(const char* data, DType dtype, i64 at, int count) {
    Vec result = {};
    for (int lane = 0; lane < count; ++lane) result[lane] = read_float(data, dtype, at + lane);
    return result;
  }

  [[gnu::noinline]] static void convert_to(char* data, DType dtype, i64 at, int count, Vec value) {
    for (int lane = 0; lane < count; ++lane) write_float(data, dtype, at + lane, value[lane]);
  }
#endif
};

// A row of a tensor, which is read as a table is.
template <class T>
struct RowOf {
  Floats<T> tensor;
  i64 start;

  JF_INLINE Real operator[](i64 column) const { return Real(tensor[start + column]); }
};

template <class T>
JF_INLINE RowOf<T> row_of(const Floats<T>& tensor, i64 start) {
  return {tensor, start};
}

template <class T, class Lanes>
JF_INLINE Vec load(const RowOf<T>& row, Lanes lanes) {
  return row.tensor.load(row.start, lanes);
}

// Any position will do.
template <class T>
JF_INLINE void prefetch_line(const Floats<T>& tensor, u64 row, i64 column) {
  u64 bytes = sizeof(T);
  if constexpr (std::is_same_v<T, AnyFloat>) {
    bytes = tensor.dtype == DType::Float32 ? 4 : tensor.dtype == DType::Float64 ? 8 : 2;
  }
  prefetch_lines<1>(uintptr_t(tensor.data) + row * bytes + column * bytes);
}

template <class T>
JF_INLINE void prefetch_number(const Floats<T>& tensor, u64 at) {
  prefetch_line(tensor, at, 0);
}

template <class... Ts>
JF_INLINE void prefetch_number(const Array<Ts...>& tensor, u64 at) {
  prefetch_lines<1>(uintptr_t(tensor.data) + at * bytes_of(tensor.dtype));
}

// For a loop from `first` to `last` that reads the entries `start` further on: a table of those,
// and of kMore after them. It is the tensor itself if that will do, and otherwise a copy in `slot`.
template <class T, u64 kMore = 0, class Entries>
JF_INLINE Table<T> window(Worker& worker, int slot, const Entries& tensor, u64 start, i64 first,
                          i64 last) {
  if (first >= last || !tensor.present) return {};
  const u64 count = jf::min<u64>(u64(last) - u64(first), INT64_MAX - kMore) + kMore,
            at = start + first;
  if (JF_LIKELY(tensor.dtype == dtype_of<T>() && lies_within(at, count, tensor.extent))) {
    return {reinterpret_cast<T*>(tensor.data) + at, first};
  }
  T* const entries = worker.table<T>(slot, 0, count).data;
  read_entries(tensor.data, tensor.dtype, tensor.extent, at, count, entries);
  return {entries, first};
}
