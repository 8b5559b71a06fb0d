# Two reductions down each bag, then a row for each row.
format: 1
namespace: standardize_bags

dtypes:
  index: [int32, int64]

ops:
  standardize_bags:
    doc: Shift and scale each column of each bag to a mean of 0 and a variance of 1.
    args:
      values: {type: Tensor, dtype: floating, shape: [N, D]}
      lengths: {type: Tensor, dtype: index, shape: [B], holds: lengths summing to N}
    returns:
      out: {like: values}
    steps:
      - map:
          for: [b in B, i in bag]
          let:
            bag: segment(lengths, b)
            centre: mean(values[j] for j in bag)
            variance: mean((values[j] - centre) ** 2 for j in bag)
          write:
            out[i]: (values[i] - centre) / sqrt(variance + 1e-5)
    backward: derived
    reference: references.py:standardize_bags
    examples:
      - args: {values: [[100.0], [500.0], [7.0]], lengths: [2, 1]}
        returns: {out: [[-1.0], [1.0], [0.0]]}
