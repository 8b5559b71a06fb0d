# Sizes and conditions that only an optional argument or an expression gives.
format: 1
namespace: implied_sizes
ops:
  absent_total:
    doc: Measured runs, and an integer that is absent.
    args:
      lengths: {type: Tensor, dtype: int64, shape: [B], holds: lengths within N}
      x: &x {type: Tensor, dtype: float64, shape: [N, D]}
      rows: {type: "SymInt?"}
    returns:
      out: {like: x, shape: [M, D]}
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, b)
          length: lengths[b]
          total: {name: M, given: rows}
          copy: {out: x}

  compared_conditions:
    doc: The fake function compares two symbolic conditions.
    args: {x: *x, flag: {type: bool}}
    returns:
      out: {like: x, when: (N > 2) == flag}
    steps:
      - map: {for: i in N, write: {out: "x[i]"}}

  optional_beside_offsets:
    doc: The offsets define B, though only the optional argument has it by itself.
    args:
      weights: {type: "Tensor?", dtype: float64, shape: [B]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      x: *x
    returns:
      out: {like: x, shape: [B]}
    steps:
      - map: {for: b in B, write: {out: "weights[b] if given(weights) else 1.0"}}

  _counts_sizes:
    args:
      x: *x
      sizes: &sizes {type: "int[]?", shape: [T], holds: at least 0}
      T: &count {type: SymInt, holds: at least 0}
    returns:
      out: {dtype: int64, shape: [T]}
    steps:
      - map: {for: t in T, write: {out: "sizes[t] if given(sizes) else 2"}}

  passes_an_absent_list:
    doc: The called op checks the entries that the list has, not those that its shape names.
    args: {x: *x, sizes: *sizes, T: *count}
    returns:
      out: {dtype: int64, shape: [T]}
    steps:
      - call: {op: _counts_sizes(...), into: out}

  segments_of_a_difference:
    doc: The number of segments has no lower bound of its own.
    args:
      x: {type: Tensor, dtype: int64, shape: [K]}
      offsets: {type: Tensor, dtype: int64, shape: [K - 1 + 1], holds: offsets within T}
      ids: {type: Tensor, dtype: int64, shape: [T]}
    returns:
      out: {like: ids}
    steps:
      - map: {for: [k in K - 1, "j in segment(offsets, k)"], write: {"out[j]": "ids[j] * 2"}}
