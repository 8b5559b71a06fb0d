# Reductions along rows, in a loop over the rows of each bag.
format: 1
namespace: gate_by_context

dtypes:
  index: [int32, int64]

ops:
  gate_by_context:
    doc: Scale each row by a sigmoid of its cosine with the context of its bag.
    args:
      values: {type: Tensor, dtype: floating, shape: [N, D]}
      context: {type: Tensor, like: values, shape: [B, D]}
      lengths: {type: Tensor, dtype: index, shape: [B], holds: lengths summing to N}
    returns:
      out: {like: values}
    steps:
      - map:
          for: [b in B, "i in segment(lengths, b)"]
          let:
            norm(x): sqrt(dot(x, x) + 1e-6)
            cosine: dot(values[i], context[b]) / (norm(values[i]) * norm(context[b]))
          write:
            out[i]: sigmoid(cosine) * values[i]
    backward: derived
    reference: references.py:gate_by_context
    examples:
      - args: {values: [[0.0, 4.0]], context: [[3.0, 0.0]], lengths: [1]}
        returns: {out: [[0.0, 2.0]]}
