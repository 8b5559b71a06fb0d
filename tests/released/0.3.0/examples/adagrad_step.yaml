# An update in place. Its time follows the number of ids, however large the table is.
format: 1
namespace: adagrad

ops:
  adagrad_step:
    doc: Row-wise Adagrad. Each row that `ids` names moves once, by the sum of its gradients.
    args:
      table: {type: Tensor, dtype: floating, shape: [R, D], mutable: true}
      moment: {type: Tensor, dtype: float32, shape: [R], mutable: true}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      grads: {type: Tensor, like: table, shape: [N, D]}
      lr: {type: float, holds: at least 0.0}
    steps:
      - map:
          for: r in distinct(ids)
          let:
            g: sum(grads[i] for i in occurrences(r))
            m: moment[r] + mean(g * g)
          update:
            moment[r]: m
            table[r]: table[r] - lr * g / (sqrt(m) + 1.0e-8)
    reference: references.py:adagrad_step
    examples:
      - args: {table: [[1.0], [1.0]], moment: [0.0, 9.0], ids: [1, 1], grads: [[1.0], [3.0]], lr: 1.25}
        returns: {table: [[1.0], [0.0]], moment: [0.0, 25.0]}
