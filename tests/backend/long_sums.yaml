# A float32 sum of many terms, in each form of loop that adds them up.
format: 1
namespace: long_sums

ops:
  normalized:
    args:
      x: &rows {type: Tensor, dtype: float32, shape: [N, D]}
    returns: {out: {like: x}}
    let: {mean: "sum(x[i]) / D", variance: "sum((x[i] - mean) ** 2) / D"}
    steps:
      - map: {for: i in N, write: {"out[i]": "(x[i] - mean) / sqrt(variance + 1e-5)"}}

  gated:
    doc: The gradients of the weight and the bias are sums down all rows.
    args:
      x: *rows
      weight: {type: Tensor, like: x, shape: [D]}
      bias: {type: Tensor, like: x, shape: [D]}
    returns: {out: {like: x}}
    let: {normed: "x[i] / sqrt(dot(x[i], x[i]) / D + 1e-5) * weight + bias"}
    steps:
      - map: {for: i in N, write: {"out[i]": "x[i] * sigmoid(normed)"}}
    backward: derived

  nested:
    doc: Each sum is in the loop over the bag, which is the one that threads share.
    args:
      x: *rows
      scales: {type: Tensor, like: x, shape: [K, D]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within K}
    returns:
      of_rows: {like: scales}
      of_weighted_rows: {like: scales}
      of_dots: {like: scales, shape: [K]}
    steps:
      - map:
          for: [b in B, "k in segment(offsets, b)"]
          write:
            of_rows[k]: sum(x[i] * scales[k] for i in N)
            of_weighted_rows[k]: sum(x[i] * sum(x[i, e] * scales[k] for e in 1) for i in N)
            of_dots[k]: sum(dot(x[i], scales[k]) for i in N)

  windows:
    doc: Runs that may overlap anywhere.
    args:
      x: *rows
      firsts: {type: Tensor, dtype: int64, shape: [K]}
    returns: {out: {like: x, shape: [2 * K, D]}}
    steps:
      - segment_copy: {for: k in K, from: "firsts[k]", length: 2, copy: {out: x}}
    backward: derived
