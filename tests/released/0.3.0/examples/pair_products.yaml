# Two sums of gathered rows, which are never stored.
format: 1
namespace: pair_products

dtypes:
  index: [int32, int64]

ops:
  pair_products:
    doc: >-
      Look up each id, and sum the products of all pairs of a bag's rows, as a factorization
      machine does.
    args:
      table: {type: Tensor, dtype: floating, shape: [R, D]}
      ids: {type: Tensor, dtype: index, shape: [N], holds: index into table}
      lengths: {type: Tensor, dtype: index, shape: [B], holds: lengths summing to N}
    returns:
      products: {like: table, shape: [B, D]}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(lengths, b)
            total: sum(table[ids[i]] for i in bag)
            squares: sum(table[ids[i]] ** 2 for i in bag)
          write:
            products[b]: (total ** 2 - squares) / 2
    backward: derived
    reference: references.py:pair_products
    examples:
      - args: {table: [[2.0], [3.0], [5.0]], ids: [0, 1, 2, 1], lengths: [3, 1]}
        returns: {products: [[31.0], [0.0]]}
