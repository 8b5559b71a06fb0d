# The adjoints of the patterns that move rows, in the forms that no shipped op has.
format: 1
namespace: derived_moves

ops:
  windows: # runs that overlap, of two tensors, with a size that the data gives
    args:
      x: &x {type: Tensor, dtype: any, shape: [N, ...]}
      firsts: &firsts {type: Tensor, dtype: int64, shape: [P], holds: index below N}
      width: &size {type: SymInt, holds: at least 0}
      w: {type: "Tensor?", dtype: floating, shape: [N], default: null}
    returns:
      xs: {like: x, shape: [M, ...]}
      ws: {like: w, shape: [M]}
    steps:
      - segment_copy:
          for: p in P
          from: firsts[p]
          length: min(width, N - firsts[p])
          total: {name: M}
          copy: {xs: x, ws: w}
    backward: derived

  padded_windows:
    args:
      x: {type: Tensor, dtype: floating, shape: [A, B, D]}
      firsts: {<<: *firsts, holds: index below A * B}
    returns: {xs: {like: x, shape: [P, 3, D]}}
    steps:
      - segment_copy:
          for: p in P
          from: firsts[p]
          length: min(p % 5, A * B - firsts[p])
          pad_to: 3
          fill: 7.0
          merge: 2
          copy: {xs: x}
    backward: derived

  tails: # proven to be in order, and read again by a later step
    args:
      lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
      x: &vector {type: Tensor, dtype: [float32, float64], shape: [N]}
      k: *size
    returns:
      kept: {like: x, shape: [M]}
      squares: {like: x, shape: [M]}
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, b + 1) - min(lengths[b], k)
          length: min(lengths[b], k)
          total: {name: M}
          copy: {kept: x}
      - map: {for: m in M, write: {squares: "kept[m] * kept[m]"}}
    backward: derived

  pairs: # runs that are summed, and overlap
    args:
      x: {type: Tensor, dtype: floating, shape: [N, ...]}
      firsts: *firsts
    returns: {sums: {like: x, shape: [P, ...]}}
    steps:
      - segment_sum:
          for: p in P
          from: firsts[p]
          length: min(2, N - firsts[p]) if 2 * p + 2 <= N else 0
          add: {sums: x}
    backward: derived

  claimed: # said to be in order, which a call may belie
    args: {x: *vector, firsts: *firsts}
    returns: {picked: {like: x, shape: [P]}}
    steps:
      - segment_copy: {for: p in P, from: "firsts[p]", length: 1, in_order: true, copy: {picked: x}}
    backward: derived

  there_and_back: # a tensor of any rows that is a result, and is read twice
    args:
      x: {type: Tensor, dtype: summable, shape: [N, ...]}
      lengths: {<<: *lengths, holds: lengths within N}
      picks: {type: Tensor, dtype: int64, shape: [P], holds: index into lengths}
    returns:
      picked: {like: x, shape: [M, ...]}
      sums: {like: picked, shape: [N, ...]}
      flipped: {like: picked}
    steps:
      - segment_copy:
          for: p in P
          from: start(lengths, picks[p])
          length: lengths[picks[p]]
          total: {name: M}
          copy: {picked: x}
      - segment_scatter_add: {for: p in P, segment: "picks[p]", of: lengths, add: {sums: picked}}
      - row_gather: {for: m in M, from: "picked[M - 1 - m]", into: "flipped[m]"}
    backward: derived

  spread_items: # a list that is a result, and whose elements a later step reads
    args:
      tables: {type: "Tensor[]", each: g in G, dtype: [float32, float64], shape: ["R[g]"]}
    returns:
      sums: {each: g in G, like: "tables[g]", shape: [2]}
      products: {dtype: float64, shape: [G]}
    steps:
      - row_scatter_add: {for: [g in G, "k in R[g]"], from: "tables[g][k]", into: "sums[g][k % 2]"}
      - map: {for: g in G, write: {products: "sums[g][0] * sums[g][1]"}}
    backward: derived

  deal: # a partition that computes, copies, and keeps no destinations of its own
    args:
      lengths: *lengths
      ids: {type: Tensor, dtype: int64, shape: [N], holds: at least 0}
      x: *vector
      rows: {<<: *x, type: "Tensor?", default: null}
    returns:
      scaled: {like: x}
      moved: {like: rows}
    steps:
      - partition:
          for: [b in B, "i in N, lengths[b] at a time"]
          cases:
            - {when: "ids[i] % 2 == 0", value: "x[i] * x[i]"}
            - {value: "x[i] * x[i - position(i)]"}
          bucket: ids[i] % 3
          buckets: 3
          write: {scaled: value}
          copy: {moved: rows}
    backward: derived

  sorted_squares: # its second derivative takes the rows back along the order
    args:
      keys: {type: Tensor, dtype: int64, shape: [N]}
      x: {type: Tensor, dtype: floating, shape: [N, D]}
    returns: {out: {like: x}}
    steps:
      - segment_sort: {for: i in N, key: keys, copy: {rows: x}}
      - map: {for: i in N, write: {"out[i]": "rows[i] * rows[i]"}}
    backward: derived
