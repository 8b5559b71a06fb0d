# Arithmetic on jagged rows. ops.yaml includes this file.
format: 1

ops:
  # ---- Pooling --------------------------------------------------------------------------------

  jagged_sum:
    doc: Sum each bag's rows. An empty bag gives zeros.
    args:
      values: &rows {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: &bags {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
    returns:
      pooled: {like: values, shape: [B, D]}
    let: &bag
      bag: segment(offsets, b)
    steps:
      - map:
          for: b in B
          write:
            pooled[b]: sum(values[i] for i in bag)
    backward: derived
    reference: rows.py:jagged_sum
    examples:
      - args: &three_bags {values: [[1.0, 6.0], [3.0, 2.0], [5.0, 4.0]], offsets: [0, 2, 2, 3]}
        returns: {pooled: [[4.0, 8.0], [0.0, 0.0], [5.0, 4.0]]}

  jagged_mean:
    extends: jagged_sum
    doc: Average each bag's rows. An empty bag gives zeros.
    steps:
      - map:
          write:
            pooled[b]: sum(values[i] for i in bag) / max(len(bag), 1)
    reference: rows.py:jagged_mean
    examples:
      - {args: *three_bags, returns: {pooled: [[2.0, 4.0], [0.0, 0.0], [5.0, 4.0]]}}

  jagged_max:
    extends: jagged_sum
    doc: >-
      Take each bag's greatest value in each column. An empty bag gives zeros. Of equal values, the
      first gets the gradient.
    steps:
      - map:
          write:
            pooled[b]: max(values[i] for i in bag) if len(bag) > 0 else 0.0
    reference: rows.py:jagged_max
    examples:
      - {args: *three_bags, returns: {pooled: [[3.0, 6.0], [0.0, 0.0], [5.0, 4.0]]}}

  gather_pool:
    doc: Look up each id in a table, and sum each bag's rows, times their `weights` if given.
    args:
      table: {type: Tensor, dtype: floating, shape: [R, D]}
      ids: {type: Tensor, dtype: index, shape: [N], holds: index into table}
      offsets: *bags
      weights: {type: "Tensor?", dtype: floating, shape: [N], default: null}
    returns:
      pooled: {like: table, shape: [B, D]}
    let:
      <<: *bag
      weight(i): weights[i] if given(weights) else 1.0
    steps:
      - map:
          for: b in B
          write:
            pooled[b]: sum(weight(i) * table[ids[i]] for i in bag)
    backward: derived
    reference: rows.py:gather_pool
    examples:
      - args:
          table: [[1.0, 2.0], [3.0, 4.0]]
          ids: [1, 0, 1]
          offsets: [0, 2, 3]
          weights: [1.0, 2.0, 0.5]
        returns: {pooled: [[5.0, 8.0], [1.5, 2.0]]}

  # ---- Scores and attention -------------------------------------------------------------------

  gather_dot:
    doc: >-
      Score each query against some rows of a table, as the logits of a sampled softmax:
      `scores[b, k]` is `dot(queries[b], table[ids[b, k]])`.
    args:
      queries: {type: Tensor, dtype: floating, shape: [B, D]}
      table: {type: Tensor, like: queries, shape: [R, D]}
      ids: {type: Tensor, dtype: index, shape: [B, K], holds: index into table}
    returns:
      scores: {like: queries, shape: [B, K]}
    steps:
      - map:
          for: [b in B, k in K]
          write:
            scores[b, k]: dot(queries[b], table[ids[b, k]])
    backward: derived
    reference: rows.py:gather_dot
    examples:
      - args: {queries: [[1.0, 2.0]], table: [[1.0, 0.0], [3.0, 4.0]], ids: [[1, 0, 1]]}
        returns: {scores: [[11.0, 1.0, 11.0]]}

  jagged_softmax:
    doc: Take the softmax down each bag's first `max_L` rows, column by column. Other rows are zeros.
    replaces: fbgemm::jagged_softmax
    args:
      values: *rows
      x_offsets: &segments {type: Tensor, dtype: index, shape: [B + 1], holds: ascending within N}
      max_L: {type: int, holds: at least 0}
    returns:
      shares: {like: values}
      same_offsets: {like: x_offsets, hands_back: x_offsets, doc: A copy of `x_offsets`.}
    steps:
      - map: {for: k in B + 1, write: {same_offsets: "wrap(x_offsets[k])"}}
      - map:
          for: [b in B, i in bag]
          let:
            bag: segment(x_offsets, b)
            top: detach(max(values[j] for j in bag if position(j) < max_L))
            mass: sum(exp(values[j] - top) for j in bag if position(j) < max_L)
          write:
            shares[i]: exp(values[i] - top) / mass if position(i) < max_L else 0.0
    backward: derived
    reference: rows.py:jagged_softmax
    examples:
      - args: {values: [[3.0], [1.0], [1.0]], x_offsets: [0, 1, 3], max_L: 2}
        returns: {shares: [[1.0], [0.5], [0.5]], same_offsets: [0, 1, 3]}
      - args: {values: [[3.0], [1.0], [1.0]], x_offsets: [0, 1, 3], max_L: 1}
        returns: {shares: [[1.0], [1.0], [0.0]], same_offsets: [0, 1, 3]}

  target_attention:
    doc: >-
      Pool each bag's values, weighted by a softmax of its keys against the bag's query. An empty
      bag gives zeros.
    args:
      query: {type: Tensor, dtype: floating, shape: [B, D]}
      keys: {type: Tensor, like: query, shape: [N, D]}
      values: {type: Tensor, like: query, shape: [N, E]}
      offsets: *bags
      scale: {type: float, default: 1.0}
    returns:
      pooled: {like: values, shape: [B, E]}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(offsets, b)
            score(i): scale * dot(query[b], keys[i])
            top: detach(max(score(i) for i in bag))
            mass: sum(exp(score(i) - top) for i in bag)
          write:
            pooled[b]: sum(exp(score(i) - top) / mass * values[i] for i in bag)
    backward: derived
    reference: rows.py:target_attention
    examples:
      - args:
          query: [[1.0, 0.0]]
          keys: [[2.0, 5.0], [2.0, 7.0]]
          values: [[10.0], [20.0]]
          offsets: [0, 2]
        returns: {pooled: [[15.0]]}

  batched_dense_vec_jagged_2d_mul:
    doc: >-
      For each bag and head, sum the bag's first `M` rows, weighted by a row of `v`. With `H` heads,
      `v` has `B * H` rows, and each row of `a_values` has the heads side by side.
    replaces: fbgemm::batched_dense_vec_jagged_2d_mul
    args:
      v: {type: Tensor, dtype: floating, shape: [R, M], view: [B, H, M]}
      a_values: {type: Tensor, like: v, shape: [N, W], view: [N, H, D]}
      a_offsets: *segments
    returns:
      pooled: {like: v, shape: [B * H, D], view: [B, H, D]}
    require:
      R == B * H: v has {R} rows, which is not a multiple of the {B} bags
      W == H * D: a_values has {W} columns, which is not a multiple of the {H} heads
    let:
      H: R // B if B > 0 else 1
      D: W // max(H, 1)
    steps:
      - map:
          for: [b in B, h in H]
          write:
            pooled[b, h]: >-
              sum(v[b, h, position(i)] * a_values[i, h]
                  for i in segment(a_offsets, b) if position(i) < M)
    backward: derived
    reference: rows.py:batched_dense_vec_jagged_2d_mul
    examples:
      - args:
          v: [[1.0, 2.0], [0.5, 0.0]]
          a_values: [[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]]
          a_offsets: [0, 3]
        returns: {pooled: [[5.0], [5.0]]}

  # ---- Jagged with dense ----------------------------------------------------------------------

  add_position_embeddings:
    doc: >-
      Add `table[p]` to the row at place `p` of its bag. Places past the table use its last row.
      Rows after the last bag are zeros.
    args:
      values: *rows
      offsets: *bags
      table: {type: Tensor, like: values, shape: [P, D]}
      from_end: {type: bool, default: false, doc: Count the places back from each bag's last row.}
    returns:
      sums: {like: values}
    require:
      P > 0 or N == 0: table has no rows, but values has {N}
    let:
      <<: *bag
      place: len(bag) - 1 - position(i) if from_end else position(i)
    steps:
      - map:
          for: [b in B, i in bag]
          write:
            sums[i]: values[i] + table[min(place, P - 1)]
    backward: derived
    reference: rows.py:add_position_embeddings
    examples:
      - args: {values: [[1.0], [2.0], [3.0]], offsets: [0, 3], table: [[10.0], [20.0]]}
        returns: {sums: [[11.0], [22.0], [23.0]]}
      - args:
          {values: [[1.0], [2.0], [3.0]], offsets: [0, 3], table: [[10.0], [20.0]], from_end: true}
        returns: {sums: [[21.0], [22.0], [13.0]]}

  jagged_dense_elementwise_mul:
    doc: >-
      Multiply each row by the row of `y` at its padded place: row `j` of bag `b` by `y[b, j]`. Rows
      with no such place are zeros. The offsets are nested as for `jagged_to_padded_dense`, and `y`
      has a dimension for each level.
    replaces: fbgemm::jagged_dense_elementwise_mul
    args: &jagged_and_dense
      x_values: *rows
      x_offsets:
        type: Tensor[]
        each: level in L
        dtype: index
        shape: ["K[level]"]
        holds: ascending within K[level + 1] - 1 if level + 1 < L else N
      y: {type: Tensor, like: x_values, shape: [B, outer..., M, D]}
    returns:
      out: {like: x_values}
      same_offsets:
        each: level in L
        like: x_offsets[level]
        hands_back: x_offsets
        doc: A copy of each of `x_offsets`.
    require: &levels_agree
      len(outer) + 1 == L: y has {len(outer) + 3} dimensions, but must have {L + 2} for x_offsets
      K[0] == B + 1: x_offsets[0] has {K[0]} entries, but must have {B + 1} for the {B} rows of y
    let:
      # Segment s of the last level is padded to y[ancestor(0), slot], if `slot` is not -1.
      inner(d, node): node if node < K[d] - 1 else -1
      parent(node, up): inner(L - 2 - up, search(x_offsets[L - 2 - up], node)) if node >= 0 else -1
      ancestor(d): fold(parent, s, L - 1 - d)
      place(d): ancestor(d + 1) - x_offsets[d][ancestor(d)]
      widen(at, d): at * outer[d] + place(d) if at >= 0 and place(d) < outer[d] else -1
      slot: fold(widen, 0 if ancestor(0) >= 0 else -1, L - 1)
      padded: slot >= 0 and position(i) < M
      dense: y[ancestor(0), slot, position(i)]
    steps:
      - map:
          for: ["s in K[L - 1] - 1", "i in segment(x_offsets[L - 1], s)"]
          write:
            out[i]: x_values[i] * dense if padded else 0.0
      - row_gather:
          for: [level in L, "k in K[level]"]
          from: x_offsets[level][k]
          into: same_offsets[level][k]
    backward: derived
    reference: rows.py:jagged_dense_elementwise_mul
    examples:
      - args: &short_and_long
          x_values: [[1.0], [2.0], [3.0], [4.0]]
          x_offsets: [[0, 1, 4]]
          y: [[[10.0], [20.0]], [[30.0], [40.0]]]
        returns: {out: [[10.0], [60.0], [120.0], [0.0]], same_offsets: [[0, 1, 4]]}

  jagged_dense_elementwise_add_jagged_output:
    extends: jagged_dense_elementwise_mul
    doc: >-
      As `jagged_dense_elementwise_mul`, but add. Rows with no padded place pass through, and rows
      after the last bag are zeros.
    replaces: fbgemm::jagged_dense_elementwise_add_jagged_output
    args:
      x_offsets: {holds: "offsets within K[level + 1] - 1 if level + 1 < L else N"}
    steps:
      - map:
          write:
            out[i]: x_values[i] + (dense if padded else 0.0)
    reference: rows.py:jagged_dense_elementwise_add_jagged_output
    examples:
      - args: *short_and_long
        returns: {out: [[11.0], [32.0], [43.0], [4.0]], same_offsets: [[0, 1, 4]]}

  jagged_dense_elementwise_add:
    doc: Add the rows, padded with zeros or cut as by `jagged_to_padded_dense`, to `y`.
    replaces: fbgemm::jagged_dense_elementwise_add
    args: *jagged_and_dense
    returns:
      out: {like: y}
    require: *levels_agree
    let:
      size(d, node): x_offsets[d][node + 1] - x_offsets[d][node]
      place(d): slot // product(outer[d + 1:]) % outer[d]
      child(node, d): x_offsets[d][node] + place(d) if node >= 0 and place(d) < size(d, node) else -1
      leaf: fold(child, b, L - 1)
      length: size(L - 1, leaf) if leaf >= 0 else 0
      first: x_offsets[L - 1][leaf] if leaf >= 0 else 0
    steps:
      - map:
          for: [b in B, slot in product(outer), m in M]
          write:
            out[b, slot, m]: y[b, slot, m] + (x_values[first + m] if m < length else 0.0)
    backward: derived
    reference: rows.py:jagged_dense_elementwise_add
    examples:
      - args: *short_and_long
        returns: {out: [[[11.0], [20.0]], [[32.0], [43.0]]]}
