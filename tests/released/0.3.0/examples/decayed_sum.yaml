# A number for each row and a row of weights, both with gradients.
format: 1
namespace: decayed_sum

dtypes:
  index: [int32, int64]

ops:
  decayed_sum:
    doc: Sum each bag's rows. Each column forgets a row at a rate of its own as the row ages.
    args:
      values: {type: Tensor, dtype: floating, shape: [N, D]}
      ages: {type: Tensor, like: values, shape: [N]}
      rates: {type: Tensor, like: values, shape: [D]}
      lengths: {type: Tensor, dtype: index, shape: [B], holds: lengths summing to N}
    returns:
      sums: {like: values, shape: [B, D]}
    steps:
      - map:
          for: b in B
          write:
            sums[b]: sum(values[i] * exp(-(rates * ages[i]) ** 2) for i in segment(lengths, b))
    backward: derived
    reference: references.py:decayed_sum
    examples:
      - args: {values: [[1.0, 2.0], [3.0, 4.0]], ages: [0.0, 9.0], rates: [0.0, 9.0], lengths: [2]}
        returns: {sums: [[4.0, 2.0]]}
