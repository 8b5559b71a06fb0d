# Products as their users would write them, with no thought of tiles. plain_products.py has each in
# PyTorch, with a matmul for each bag.
format: 1
namespace: plain_products

ops:
  feed_forward:
    doc: Two layers that all bags share, with a bias for each bag between them.
    args:
      x: &rows {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: &bags {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      up: {type: Tensor, like: x, shape: [M, D]}
      shift: {type: Tensor, like: x, shape: [B, M]}
      down: {type: Tensor, like: x, shape: [M, D]}
    returns: {out: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write:
            out[i]: x[i] + relu(x[i] @ up.T + shift[b]) @ down
    backward: derived

  late_interaction:
    doc: The mean, over a query's tokens, of the best score among a document's.
    args:
      x: *rows
      offsets: *bags
      tokens: {type: Tensor, like: x, shape: [M, D]}
      documents: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within M}
    returns: {scores: {like: x, shape: [B]}}
    steps:
      - map:
          for: b in B
          let:
            best(i): max(dot(x[i], tokens[j]) for j in segment(documents, b))
          write:
            scores[b]: mean(max(best(i), 0.0) for i in segment(offsets, b))
    backward: derived

  table_loss:
    doc: The cross entropy of each row over a whole table, whose logits are never stored.
    args:
      x: *rows
      table: {type: Tensor, like: x, shape: [R, D]}
      labels: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
    returns: {losses: {like: x, shape: [N]}}
    steps:
      - map:
          for: i in N
          let:
            logit(r): dot(x[i], table[r])
            top: detach(max(logit(r) for r in R))
          write:
            losses[i]: top + log(sum(exp(logit(r) - top) for r in R)) - logit(labels[i])
    backward: derived

  convolution:
    doc: A causal convolution within each bag, with a matrix for each tap.
    args:
      x: *rows
      offsets: *bags
      taps: {type: Tensor, like: x, shape: [K, D, E]}
    returns: {out: {like: x, shape: [N, E]}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write:
            out[i]: tanh(sum(x[i - k] @ taps[k] for k in K if k <= position(i)))
    backward: derived

  cosine_attention:
    doc: Each row attends to the looked-up rows of its bag that are of its kind, by their cosines.
    args:
      x: *rows
      offsets: *bags
      table: {type: Tensor, like: x, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      kinds: {type: Tensor, dtype: int64, shape: [N]}
      heat: {type: Tensor, like: x, shape: [1]}
    returns: {out: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            unit(row): row / sqrt(dot(row, row))
            past: range(offsets[b], i + 1)
            weight(j): exp(heat[0] * dot(unit(x[i]), unit(table[ids[j]])))
            mass: sum(weight(j) for j in past if kinds[j] == kinds[i])
          write:
            out[i]: sum(weight(j) / mass * table[ids[j]] for j in past if kinds[j] == kinds[i])
    backward: derived

  projected_attention:
    doc: Linear attention whose queries, keys and values are projected in the same step.
    args:
      x: *rows
      offsets: *bags
      wq: &square {type: Tensor, like: x, shape: [D, D]}
      wk: *square
      wv: *square
    returns: {out: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            score(j): relu(dot(x[i] @ wq, x[j] @ wk))
          write:
            out[i]: sum(score(j) * (x[j] @ wv) for j in range(offsets[b], i + 1))
    backward: derived
