# Reductions along each row. The gradients of `weight` and `bias` are sums down all rows.
format: 1
namespace: layer_norm

ops:
  layer_norm:
    doc: Bring each row to a mean of 0 and a variance of 1, and then scale and shift its columns.
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      weight: {type: Tensor, like: x, shape: [D]}
      bias: {type: Tensor, like: x, shape: [D]}
      eps: {type: float, default: 1.0e-5}
    returns:
      out: {like: x}
    let:
      centred: x[i] - sum(x[i]) / D
      variance: sum(centred ** 2) / D
      normed: centred / sqrt(variance + eps) * weight + bias
    steps:
      - map: {for: i in N, write: {"out[i]": normed}}
    backward: derived
    reference: references.py:layer_norm
    examples:
      - args: {x: [[1.0, 5.0]], weight: [2.0, 3.0], bias: [0.5, 0.0], eps: 0.0}
        returns: {out: [[-1.5, 3.0]]}

  swish_layer_norm:
    extends: layer_norm
    doc: Gate each row by the sigmoid of its layer norm.
    steps:
      - map: {write: {"out[i]": "x[i] * sigmoid(normed)"}}
    reference: references.py:swish_layer_norm
    examples:
      - args: {x: [[1.0, 5.0]], weight: [2.0, 3.0], bias: [2.0, -3.0], eps: 0.0}
        returns: {out: [[0.5, 2.5]]}
