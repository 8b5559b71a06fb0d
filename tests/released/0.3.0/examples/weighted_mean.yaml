format: 1
namespace: pooling

ops:
  weighted_mean:
    doc: The mean of each bag's values, weighted by the squares of `scales`. An empty bag gives 0.
    reference: references.py:weighted_mean
    args:
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      values: {type: Tensor, dtype: [float32, float64], shape: [N]}
      scales: {type: Tensor, dtype: [float32, float64], shape: [N]}
    returns: {means: {like: values, shape: [B]}}
    steps:
      - segment_reduce:
          for: [b in B, "i in N, lengths[b] at a time"]
          sum: {weighted: "scales[i] * scales[i] * values[i]", mass: "scales[i] * scales[i]"}
          write: {means: weighted / mass if mass > 0 else 0.0}
    backward: derived
    examples:
      - args: {lengths: [2, 0], values: [10.0, 5.0], scales: [1.0, 2.0]}
        returns: {means: [6.0, 0.0]}
