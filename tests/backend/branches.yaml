# Uses of the patterns that no shipped op has. Each has a check that can fail before its kernels run.
format: 1
namespace: branches

ops:
  scattered:
    args:
      lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
      x: &x {type: Tensor, dtype: floating, shape: [N, D]}
      picks: &picks {type: Tensor, dtype: int64, shape: [N]}
    returns: {sums: {like: x, shape: [B, D]}}
    steps:
      - row_scatter_add: {for: k in N, from: "x[k]", into: "sums[picks[k]]"}

  ranked:
    args:
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: ascending within N}
      x: *x
      picks: *picks
    returns:
      rows: {like: x}
      best: {like: x, shape: [B, 3, D]}
      order: {dtype: int64, shape: [N]}
      places: {dtype: int64, shape: [N]}
    steps:
      - segment_sort:
          for: [b in B, "i in segment(offsets, b)"]
          key: picks[i] % 7
          order_into: order
          positions_into: places
          copy: {rows: x}
      - segment_sort: {for: [b in B, "i in segment(offsets, b)"], key: picks, limit: 3, copy: {best: x}}
    backward: derived

  uncounted:
    args: {lengths: *lengths, picks: *picks}
    returns: {rests: {like: picks}, copies: {like: picks}}
    steps:
      - partition:
          for: &ragged [b in B, "i in N, lengths[b] at a time"]
          buckets: 3
          bucket: picks[i] % 3
          write: {rests: "picks[i] // 3"}
      - segment_map: {for: *ragged, write: {copies: "picks[picks[i]]"}}

  moved_twice:
    args: {lengths: *lengths, x: *x}
    returns: {firsts: {like: x, shape: [M, D]}, joined: {like: x, shape: [2 * N, D]}}
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, B - 1 - b)
          length: min(lengths[B - 1 - b], 2)
          total: {name: M}
          copy: {firsts: x}
      - multi_copy: {for: once in 1, source: x, from: 0, length: N, repeat_to: 2 * N, into: joined}
    backward: derived

  extremes:
    args: {lengths: *lengths, x: *x, picks: *picks}
    returns:
      spread: {like: x, shape: [B, D]}
      sums: {dtype: int64, shape: [B]}
    steps:
      - map:
          for: b in B
          let: {bag: "segment(lengths, b)"}
          write:
            spread[b]: max(x[i] for i in bag) - min(x[i] for i in bag)
            sums[b]: sum(picks[i] for i in bag)
