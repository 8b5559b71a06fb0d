# Backward formulas that are written by hand.
format: 1
namespace: backward_formulas
ops:
  bag_moments:
    doc: Its backward knows nothing of `second`, nor of `weights`.
    args:
      lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
      x: &numbers {type: Tensor, dtype: float64, shape: [N]}
      weights: *numbers
    returns: {first: {like: x, shape: [B]}, second: {like: x, shape: [B]}}
    steps:
      - segment_reduce:
          for: &bags [bag in B, "k in N, lengths[bag] at a time"]
          sum: {linear: "weights[k] * x[k]", square: "x[k] * x[k]"}
          write: {first: linear, second: square}
    backward: {x: "_first_moment_backward(grad.first, ...)"}

  _first_moment_backward:
    args: {upstream: {type: Tensor, dtype: float64, shape: [B]}, lengths: *lengths, weights: *numbers}
    returns: {slopes: {like: weights}}
    steps:
      - segment_map: {for: *bags, write: {slopes: "weights[k] * upstream[bag]"}}

  staggered_rows:
    doc: An item's number decides its rows, so its backward needs the whole list.
    args: {sources: &sources {type: "Tensor[]", each: s in S, dtype: float64, shape: ["R[s]", ...]}, rows: &rows {type: "Tensor[]", each: s in S, dtype: int64, shape: ["K[s]"], holds: at least 0}}
    returns: {taken: {each: s in S, like: "sources[s]", shape: ["K[s]", ...]}}
    steps:
      - row_gather: {for: &picks [s in S, "k in K[s]"], from: "sources[s][(rows[s][k] + s) % R[s]]", into: "taken[s][k]"}
    backward: {sources: "_staggered_backward(grad.taken, rows, R)"}

  _staggered_backward:
    args:
      upstream: {type: "Tensor[]", each: s in S, dtype: float64, shape: ["K[s]", ...]}
      rows: *rows
      R: &heights {type: "SymInt[]", shape: [S], holds: at least 0}
    returns: {sums: &sums {each: s in S, like: "upstream[s]", shape: ["R[s]", ...]}}
    steps:
      - row_scatter_add:
          {for: *picks, from: "upstream[s][k]", into: "sums[s][(rows[s][k] + s) % R[s]]"}

  tabled_rows:
    doc: One tensor has a row for each item, so its backward needs the whole list too.
    args:
      sources: *sources
      rows: &table {type: Tensor, dtype: int64, shape: [S, K], holds: at least 0}
    returns: {taken: {each: s in S, like: "sources[s]", shape: [K, ...]}}
    steps:
      - row_gather: {for: [s in S, k in K], from: "sources[s][rows[s, k] % R[s]]", into: "taken[s][k]"}
    backward: {sources: "_tabled_backward(grad.taken, rows, R)"}

  _tabled_backward:
    args:
      upstream: {type: "Tensor[]", each: s in S, dtype: float64, shape: [K, ...]}
      rows: *table
      R: *heights
    returns: {sums: *sums}
    steps:
      - row_scatter_add:
          {for: [s in S, k in K], from: "upstream[s][k]", into: "sums[s][rows[s, k] % R[s]]"}

  triple_product:
    doc: Three formulas pick from one call.
    args: {x: *numbers, y: *numbers, z: *numbers}
    returns: {product: {like: x}}
    steps:
      - map: {for: k in N, write: {product: "x[k] * y[k] * z[k]"}}
    backward:
      x: _triple_backward(grad.product, ...).of_x
      y: _triple_backward(grad.product, ...).of_y
      z: _triple_backward(grad.product, ...).of_z

  _triple_backward:
    args: {up: *numbers, x: *numbers, y: *numbers, z: *numbers}
    returns: {of_x: {like: x}, of_y: {like: x}, of_z: {like: x}}
    steps:
      - map:
          for: k in N
          write: {of_x: "up[k] * y[k] * z[k]", of_y: "up[k] * x[k] * z[k]", of_z: "up[k] * x[k] * y[k]"}
