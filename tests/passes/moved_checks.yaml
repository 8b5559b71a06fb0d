# Ops whose checks and sums the passes move to other steps.
format: 1
namespace: moved_checks
ops:
  named_divisor:
    doc: A row kernel divides by a size.
    args: {x: &x {type: Tensor, dtype: float64, shape: [N, D]}, rows: {type: SymInt, holds: at least 0}}
    returns:
      out: {like: x, shape: [rows, D]}
    steps:
      - map: {for: i in rows, write: {out: "x[i % N]"}}

  order_of_checks:
    doc: Two checks in a ragged loop, of which the second is the same in each iteration.
    args:
      offsets: &offsets {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index below B}
      picks: {type: Tensor, dtype: int64, shape: [B], holds: index below N}
      x: *x
    returns:
      out: {like: x}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          require: {"ids[i] % 3 > 0": "ids[{i}] is a multiple of 3"}
          write: {"out[i]": "x[picks[b] + 1]"}

  grouped_terms:
    doc: Terms that are added at any place have a search, and a range from an inner variable.
    args: {offsets: *offsets, x: *x}
    returns:
      out: {like: x}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          add:
            out[i // 2]: sum(x[b % N] for j in range(max(i - 3, 0), i + 1) if search(offsets, j) > 0)

  read_at_the_end:
    doc: Its guards become a step of their own. On CUDA, the reads must wait for that.
    args:
      w: {type: Tensor, dtype: float64, shape: [B]}
      picks: {type: Tensor, dtype: int64, shape: [B]}
    returns:
      out: {like: w}
    steps:
      - map: {for: b in B, write: {"out[b]": "w[picks[b]]"}}
