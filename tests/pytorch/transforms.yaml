# For test_transforms.py: a derived gradient with residuals, a linear one, and a formula.
format: 1
namespace: transforms

ops:
  pool:
    args:
      query: {type: Tensor, dtype: [float32, float64], shape: [B, D]}
      keys: {type: Tensor, like: query, shape: [N, D]}
      offsets: &offsets {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {pooled: {like: query}}
    steps:
      - map:
          for: b in B
          let:
            weight(i): exp(dot(query[b], keys[i]))
            mass: sum(weight(i) for i in segment(offsets, b))
          write:
            pooled[b]: sum(weight(i) / mass * keys[i] for i in segment(offsets, b))
    backward: derived

  second_rows:
    args:
      x: {type: Tensor, dtype: float64, shape: [N, D]}
      offsets: *offsets
      scale: {type: float}
    returns: {rows: {like: x, shape: [B, D]}}
    steps:
      - map:
          for: b in B
          write:
            rows[b]: scale * x[offsets[b] + 1] if len(segment(offsets, b)) > 1 else -inf
    backward: derived

  square:
    args: {x: &vector {type: Tensor, dtype: float64, shape: [N]}}
    returns: {y: {like: x}}
    steps: [map: {for: i in N, write: {y: "x[i] * x[i]"}}]
    backward: {x: "_doubled_product(x, grad.y)"}

  _doubled_product:
    args: {a: *vector, b: *vector}
    returns: {y: {like: a}}
    steps: [map: {for: i in N, write: {y: "2 * a[i] * b[i]"}}]
