# Attention within bags, and a matmul for each bag. ops.yaml includes this file.
format: 1

ops:
  # ---- Attention ------------------------------------------------------------------------------

  jagged_attention:
    doc: >-
      Softmax attention within each bag. With `G` heads of keys and values, each serves `H / G`
      consecutive heads of queries. A bag's last query is level with its last key, and a key's
      distance is how many rows it lies before the query. A query that sees no key gives zeros, as
      do rows after the last bag.
    args:
      q: &queries
        {type: Tensor, dtype: floating, shape: [N, H, D], view: [N, G, "H // max(G, 1)", D]}
      k: &keys {type: Tensor, like: q, shape: [M, G, D]}
      v: &values {type: Tensor, like: q, shape: [M, G, E]}
      offsets: &bags {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
      key_offsets:
        type: Tensor?
        dtype: index
        shape: [B + 1]
        holds: offsets within M
        default: null
        doc: The bags of `k` and `v`, as for a cache. By default they are those of `q`.
      causal: {type: bool, default: false, doc: Hide the keys at a negative distance.}
      window:
        type: int?
        holds: at least 0
        default: null
        doc: Hide the keys that are further away than this, on either side.
      bias:
        type: Tensor?
        like: q
        shape: [H, P]
        view: [G, R, P]
        default: null
        doc: >-
          Added to each scaled score: `bias[h, distance]` if `causal`, and otherwise
          `bias[h, P // 2 + distance]`. Distances past an end of the table use that end.
      scale: {type: "float?", default: null, doc: "Of the scores. By default, `1 / sqrt(D)`."}
      dropout_p: &dropout
        type: float
        default: 0.0
        doc: The probability that a weight is zeroed. The others are divided by `1 - dropout_p`.
    returns: &attended
      out: {like: q, shape: [N, H, E], view: [N, G, R, E]}
    require:
      H == G * R: q has {H} heads, which is not a multiple of the {G} of k
      not given(bias) or P > 0: bias has no columns
      given(key_offsets) or M == N: k has {M} rows, but must have the {N} of q without key_offsets
    let:
      R: H // max(G, 1)
    steps:
      - map: {for: n in B + 1, write: {ends: "key_offsets[n] if given(key_offsets) else offsets[n]"}}
      - call: {op: "_attend(q, k, v, offsets, ends, ...)", into: out}
    backward: derived
    reference: products.py:jagged_attention
    examples:
      - args: &three_rows
          q: [[[0.0]], [[0.0]], [[0.0]]]
          k: [[[1.0]], [[2.0]], [[3.0]]]
          v: [[[10.0]], [[20.0]], [[60.0]]]
          offsets: [0, 2, 3]
        returns: {out: [[[15.0]], [[15.0]], [[60.0]]]}
      - args: {<<: *three_rows, offsets: [0, 3], causal: true, window: 1}
        returns: {out: [[[10.0]], [[15.0]], [[40.0]]]}
      - args: {<<: *three_rows, q: [[[0.0]], [[0.0]]], offsets: [0, 2], key_offsets: [0, 3], causal: true}
        returns: {out: [[[15.0]], [[30.0]]]}

  _attend:
    doc: With the keys' offsets always given, their bags are segments, whose gradients are cheap.
    args:
      q: *queries
      k: *keys
      v: *values
      offsets: *bags
      key_offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within M}
      causal: {type: bool}
      window: {type: "int?", holds: at least 0}
      bias: {type: "Tensor?", like: q, shape: [H, P], view: [G, R, P]}
      scale: {type: "float?"}
      dropout_p: {type: float}
    returns: *attended
    let:
      R: H // max(G, 1)
      bag: segment(offsets, b)
      keys: segment(key_offsets, b)
      distance(j): (len(keys) - position(j)) - (len(bag) - position(i))
      near(j): not given(window) or -window <= distance(j) <= window
      seen(j): near(j) and (not causal or distance(j) >= 0)
      centre: 0 if causal else P // 2
      column(j): max(min(centre + distance(j), P - 1), 0)
      factor: scale if given(scale) else 1 / sqrt(float(max(D, 1)))
      score(j): factor * dot(q[i, g, r], k[j, g]) + (bias[g, r, column(j)] if given(bias) else 0.0)
      top: detach(max(score(j) for j in keys if seen(j)))
      mass: sum(exp(score(j) - top) for j in keys if seen(j))
      weight(j): dropout(exp(score(j) - top) / mass, dropout_p, g * R + r, i, j)
    steps:
      - map:
          for: [b in B, i in bag, g in G, r in R]
          write:
            out[i, g, r]: sum(weight(j) * v[j, g] for j in keys if seen(j))

  hstu_attention:
    doc: >-
      HSTU's attention, which has no softmax: a value's weight is `silu(alpha * dot(q, k))` over
      `max_seq_len`. A bag has its context, then its history, then its targets. A row sees itself
      and the context and history before it, and the context also sees all of itself and of the
      history. Rows after the last bag are zeros.
    args:
      q: {type: Tensor, dtype: floating, shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q, shape: [N, H, E]}
      offsets: *bags
      max_seq_len: {type: int, holds: at least 1, doc: It only divides the weights. No bag is cut.}
      alpha: {type: float}
      num_targets:
        type: Tensor?
        dtype: index
        shape: [B]
        holds: at least 0
        default: null
        doc: How many rows at the end of each bag are targets. They do not see each other.
      max_attn_len:
        type: int
        holds: at least 0
        default: 0
        doc: >-
          How many places back a row sees, or 0 for no limit. The whole context is one place, and
          so are the targets.
      contextual_seq_len:
        type: int
        holds: at least 0
        default: 0
        doc: How many rows at the start of each bag are its context.
      dropout_p: *dropout
    returns:
      out: {like: v}
    let:
      bag: segment(offsets, b)
      merged: max(contextual_seq_len - 1, 0) # rows of the context that have no place of their own
      target_place: len(bag) - merged - (num_targets[b] if given(num_targets) else 0)
      place(row): min(max(row - offsets[b] - merged, 0), target_place)
      before(j): place(j) < place(i) and (max_attn_len == 0 or place(i) - place(j) <= max_attn_len)
      from_context(j): contextual_seq_len > 0 and place(i) == 0 and place(j) < target_place
      seen(j): j == i or before(j) or from_context(j)
      weight(j): dropout(silu(alpha * dot(q[i, h], k[j, h])) / max_seq_len, dropout_p, h, i, j)
    steps:
      - map:
          for: [b in B, i in bag, h in H]
          write:
            out[i, h]: sum(weight(j) * v[j, h] for j in bag if seen(j))
    backward: derived
    reference: products.py:hstu_attention
    examples:
      - args: &four_rows # each weight is 1, so a digit of the result tells whether a row is seen
          q: [[[1.0]], [[1.0]], [[1.0]], [[1.0]]]
          k: [[[1.0]], [[1.0]], [[1.0]], [[1.0]]]
          v: [[[1.0]], [[10.0]], [[100.0]], [[1000.0]]]
          offsets: [0, 4]
          max_seq_len: 64
          alpha: 64.0
        returns: {out: [[[1.0]], [[11.0]], [[111.0]], [[1111.0]]]}
      - args: {<<: *four_rows, num_targets: [2], max_attn_len: 1, contextual_seq_len: 1}
        returns: {out: [[[11.0]], [[11.0]], [[110.0]], [[1010.0]]]}

  # ---- Matmuls --------------------------------------------------------------------------------

  jagged_bmm:
    doc: >-
      Multiply each bag's rows by that bag's matrix, and add its row of `bias` if given. Rows after
      the last bag are zeros.
    args:
      values: &rows {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: *bags
      matrices: {type: Tensor, like: values, shape: [B, D, E]}
      bias: {type: "Tensor?", like: values, shape: [B, E], default: null}
    returns:
      out: {like: values, shape: [N, E]}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write:
            out[i]: values[i] @ matrices[b] + (bias[b] if given(bias) else 0.0)
    backward: derived
    reference: products.py:jagged_bmm
    examples:
      - args:
          values: [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
          offsets: [0, 2, 3]
          matrices: [[[1.0], [10.0]], [[-1.0], [1.0]]]
          bias: [[0.5], [100.0]]
        returns: {out: [[21.5], [43.5], [101.0]]}

  jagged_dense_bmm:
    doc: Multiply each bag's first `max_L` rows by that bag's matrix. Other rows are zeros.
    replaces: fbgemm::jagged_dense_bmm
    args:
      x_values: *rows
      x_offsets: &segments {type: Tensor, dtype: index, shape: [B + 1], holds: ascending within N}
      y: {type: Tensor, like: x_values, shape: [B, D, E]}
      max_L: &longest {type: int, holds: at least 0}
    returns:
      out: {like: x_values, shape: [N, E]}
      same_offsets: {like: x_offsets, hands_back: x_offsets, doc: A copy of `x_offsets`.}
    steps:
      - map:
          for: [b in B, "i in segment(x_offsets, b)"]
          write:
            out[i]: x_values[i] @ y[b] if position(i) < max_L else 0.0
      - map: {for: k in B + 1, write: {same_offsets: "wrap(x_offsets[k])"}}
    backward: derived
    reference: products.py:jagged_dense_bmm
    examples:
      - args: &two_bags
          x_values: [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
          x_offsets: [0, 2, 3]
          y: [[[1.0], [10.0]], [[-1.0], [1.0]]]
          max_L: 2
        returns: {out: [[21.0], [43.0], [1.0]], same_offsets: [0, 2, 3]}
      - args: {<<: *two_bags, max_L: 1}
        returns: {out: [[21.0], [0.0], [1.0]], same_offsets: [0, 2, 3]}

  jagged_jagged_bmm:
    doc: >-
      For each bag, `x.T @ y`, where `x` and `y` are its first `max_L` rows of `x_values` and
      `y_values`. An empty bag gives zeros.
    replaces: fbgemm::jagged_jagged_bmm
    args:
      x_values: *rows
      y_values: {type: Tensor, like: x_values, shape: [N, E]}
      x_offsets: *segments
      max_L: *longest
    returns:
      out: {like: x_values, shape: [B, D, E]}
    steps:
      - map:
          for: [b in B, d in D]
          write:
            out[b, d]: >-
              sum(x_values[i, d] * y_values[i] for i in segment(x_offsets, b) if position(i) < max_L)
    backward: derived
    reference: products.py:jagged_jagged_bmm
    examples:
      - args:
          x_values: [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
          y_values: [[1.0], [10.0], [-1.0]]
          x_offsets: [0, 2, 3]
          max_L: 2
        returns: {out: [[[31.0], [42.0]], [[-5.0], [-6.0]]]}
