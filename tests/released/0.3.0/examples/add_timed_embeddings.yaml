# Two lookups for each row, in tables that are small beside the batch.
format: 1
namespace: add_timed_embeddings

ops:
  add_timed_embeddings:
    doc: >-
      Add to each row one row of `by_position`, for its place in its bag, and one of `by_age`, for
      the square root of the minutes from it to the bag's last row. Both stop at the table's end.
    args:
      values: {type: Tensor, dtype: floating, shape: [N, D]}
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      seconds: {type: Tensor, dtype: int64, shape: [N]}
      by_position: {type: Tensor, like: values, shape: [P, D]}
      by_age: {type: Tensor, like: values, shape: [A, D]}
    returns:
      out: {like: values}
    require:
      P > 0 and A > 0: the tables have {P} and {A} rows, but each needs at least one
    steps:
      - map:
          for: [b in B, i in bag]
          let:
            bag: segment(lengths, b)
            minutes: max(seconds[start(lengths, b + 1) - 1] - seconds[i], 0) // 60
            age: min(int(sqrt(minutes)), A - 1)
          write:
            out[i]: values[i] + by_position[min(position(i), P - 1)] + by_age[age]
    backward: derived
    reference: references.py:add_timed_embeddings
    examples:
      - args:
          values: [[1.0], [2.0], [3.0]]
          lengths: [3]
          seconds: [0, 500, 600]
          by_position: [[10.0], [20.0]]
          by_age: [[100.0], [200.0], [300.0]]
        returns: {out: [[311.0], [222.0], [123.0]]}
