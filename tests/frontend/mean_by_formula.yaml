# examples/weighted_mean.yaml with a backward op that is written by hand.
format: 1
namespace: pooling

ops:
  weighted_mean:
    doc: The mean of each bag's values, weighted by the squares of `scales`. An empty bag gives 0.
    reference: references.py:weighted_mean
    args: &inputs
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      values: {type: Tensor, dtype: [float32, float64], shape: [N]}
      scales: {type: Tensor, dtype: [float32, float64], shape: [N]}
    returns: {means: {like: values, shape: [B]}}
    steps:
      - segment_reduce: &sums
          for: &bags [b in B, "i in N, lengths[b] at a time"]
          sum: {weighted: "scales[i] * scales[i] * values[i]", mass: "scales[i] * scales[i]"}
          write: {means: weighted / mass if mass > 0 else 0.0}
    backward:
      values: _weighted_mean_backward(..., upstream=grad.means).of_values
      scales: _weighted_mean_backward(..., upstream=grad.means).of_scales
    examples:
      - args: {lengths: [2, 0], values: [10.0, 5.0], scales: [1.0, 2.0]}
        returns: {means: [6.0, 0.0]}

  _weighted_mean_backward:
    args: {<<: *inputs, upstream: {type: Tensor, dtype: [float32, float64], shape: [B]}}
    returns: {of_values: {like: values}, of_scales: {like: scales}}
    steps:
      - segment_reduce:
          <<: *sums
          write:
            mean: weighted / mass if mass > 0 else 0.0
            share: upstream[b] / mass if mass > 0 else 0.0
      - segment_map:
          for: *bags
          write:
            of_values: share[b] * scales[i] * scales[i]
            of_scales: share[b] * 2 * scales[i] * (values[i] - mean[b])
