# The forms of segment_sort and multi_copy that no shipped op has.
format: 1
namespace: moves

ops:
  cheapest:
    doc: The rows of each bag's `k` cheapest entries. Those without a price come last.
    args:
      rows: {type: Tensor, dtype: summable, shape: [N, ...]}
      prices: {type: Tensor, dtype: int32, shape: [N]}
      lengths: {type: Tensor, dtype: int32, shape: [B], holds: lengths within N}
      k: {type: SymInt, holds: at least 0}
    returns:
      chosen: {like: rows, shape: [B, k, ...]}
      order: {dtype: int64, shape: [B, k]}
    steps:
      - segment_sort:
          for: [b in B, "i in segment(lengths, b)"]
          cases:
            - {when: "prices[i] > 0", price: "log(prices[i])"}
            - {price: inf}
          key: price
          limit: k
          order_into: order
          copy: {chosen: rows}
    backward: derived

  windows:
    doc: Each of two results takes a window of columns of `left` or of `right` for each choice.
    args:
      left: {type: Tensor, dtype: summable, shape: [R, A, ...]}
      right: {type: Tensor, like: left, shape: [R, C, ...]}
      choices: {type: Tensor, dtype: int32, shape: [K], holds: at least 0}
    returns:
      once: {like: left, shape: [R, "M[0]", ...]}
      twice: {like: left, shape: [R, "M[1]", ...]}
    let:
      side: choices[k] % 2
      columns: C if side == 1 else A
      first: choices[k] // 2 % (columns + 1)
      taken: min(columns - first, choices[k] % 5)
    steps:
      - multi_copy:
          for: [result in 2, k in K]
          source: [left, right]
          axis: 1
          item: side
          from: first
          length: taken
          repeat_to: taken * (result + 1) + k % 2
          total: {name: M}
          into: [once, twice]
    backward: derived

  placed:
    doc: Runs whose places the caller gives, rightly or not.
    args:
      rows: {type: Tensor, dtype: any, shape: [N, ...]}
      runs: {type: Tensor, dtype: int64, shape: [G, B, 4]}
      size: {type: SymInt, holds: at least 0}
    returns:
      joined: {like: rows, shape: [size, ...]}
    steps:
      - multi_copy:
          for: [g in G, b in B]
          source: rows
          from: runs[g, b, 0]
          length: runs[g, b, 1]
          repeat_to: runs[g, b, 2]
          at: runs[g, b, 3]
          into: joined
