# Dropout of a row. The backward draws the same numbers again, so no mask is stored.
format: 1
namespace: gated_norm

ops:
  gated_norm:
    doc: "`dropout(u * layer_norm(x))`, as at the end of an HSTU layer."
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      u: {type: Tensor, like: x}
      weight: {type: Tensor, like: x, shape: [D]}
      bias: {type: Tensor, like: x, shape: [D]}
      p: {type: float}
    returns:
      out: {like: x}
    let:
      centred: x[i] - mean(x[i])
      normed: centred / sqrt(mean(centred ** 2) + 1.0e-5) * weight + bias
    steps:
      - map: {for: i in N, write: {"out[i]": "dropout(u[i] * normed, p, i)"}}
    backward: derived
    reference: references.py:gated_norm
