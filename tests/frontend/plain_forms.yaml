# Forms that come naturally to someone who knows PyTorch.
format: 1
namespace: plain_forms

ops:
  descended:
    doc: "`add` makes temporaries, of rows and of counts."
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      table: {type: Tensor, like: x, shape: [U, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
    returns: {out: {like: table}}
    steps:
      - map: {for: i in N, add: {"sums[ids[i]]": "x[i]", "counts[ids[i]]": "ids[i] >= 0"}}
      - map: {for: u in U, write: {"out[u]": "table[u] - sums[u] / max(counts[u], 1)"}}
    backward: derived

  masked:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      mask: {type: Tensor, dtype: bool, shape: [N]}
      weights: {type: Tensor, dtype: floating, shape: [N], holds: at least 0.01}
      eps: {type: float, holds: at least 1e-5}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {"out[i]": "x[i] * mask[i] / (weights[i] + eps)"}}
    backward: derived

  checked:
    doc: It hides the package's function of this name, and gives NaN for a temperature of 0.
    args:
      x: {type: Tensor, dtype: float32, shape: [N]}
      temperature: {type: float}
    returns: {y: {like: x}}
    steps:
      - map: {for: i in N, write: {y: "x[i] / temperature - 2.0 * x[i] / temperature"}}
    backward: derived
