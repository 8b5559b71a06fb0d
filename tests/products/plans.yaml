# Ops whose plans are looked at, and run on the interpreter.
format: 1
namespace: product_plans

ops:
  whole_softmax:
    args:
      q: {type: Tensor, dtype: float64, shape: [N, D]}
      k: {type: Tensor, like: q}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q}}
    let:
      bag: segment(offsets, b)
      past: range(offsets[b], i + 1)
      score(j): dot(q[i], k[j])
      y: sum(exp(score(j)) / sum(exp(score(t)) for t in bag) * k[j] for j in bag)
    steps:
      - map: {for: [b in B, i in bag], write: {"out[i]": y}}
    backward: derived
  ranged:
    doc: No formula gives the queries of a key.
    extends: whole_softmax
    args: {reach: {type: Tensor, dtype: int64, shape: [N], holds: at least 0}}
    let: {y: "sum(tanh(score(j)) * k[j] for j in range(i - min(reach[i], position(i)), i + 1))"}
  past_the_bag:
    doc: Its keys reach into the next bag, and only a test keeps them inside the tensor.
    extends: whole_softmax
    let: {y: "sum(tanh(score(j)) * k[j] for j in range(i // 2, i + 3) if j < N)"}
  learned_bias:
    extends: whole_softmax
    args: {bias: {type: Tensor, like: q, shape: [P]}}
    let: {y: "sum(tanh(score(j) + bias[min(i - j, P - 1)]) * k[j] for j in past)"}
  centred_keys:
    doc: Each block would need the bag's mean.
    extends: whole_softmax
    let: {score(j): "dot(q[i], k[j] - mean(k[t] for t in bag))", y: "sum(score(j) * k[j] for j in past)"}
  a_sum_for_each_key:
    extends: whole_softmax
    args: {w: {type: Tensor, like: q, shape: [N]}}
    let: {y: "sum(score(j) / sum(exp(w[t]) for t in range(offsets[b], j + 1)) * k[j] for j in past)"}
  softmax_over_queries:
    extends: whole_softmax
    let: {y: "sum(exp(score(j)) / sum(exp(dot(q[t], k[j])) for t in bag) * k[j] for j in bag)"}
  paired_keys:
    doc: A key is at a constant index.
    extends: whole_softmax
    args: {k: {type: Tensor, like: q, shape: [N, 2, D]}}
    let: {score(j): "dot(q[i], k[j, 0])", y: "sum(tanh(score(j)) * k[j, 1] for j in past)"}
  matrix_by_distance:
    doc: A tile takes only the distances that its queries have.
    extends: whole_softmax
    args: {w: {type: Tensor, like: q, shape: [N, D, D]}}
    let: {y: "sum(k[i - t] @ w[t] for t in range(0, position(i) + 1))"}
  row_by_position:
    doc: All bags have the same keys, and a short one has only the first few.
    extends: whole_softmax
    let: {y: "sum(tanh(score(t)) * k[t] for t in range(0, position(i) + 1))"}
  gated_layer:
    doc: Its hidden rows are kept.
    extends: whole_softmax
    args: {w: {type: Tensor, like: q, shape: [B, D, M]}, u: {type: Tensor, like: q, shape: [D, M]}}
    let: {y: "(tanh(q[i] @ w[b]) * (q[i] @ u + k[i] @ u)) @ u.T"}
  loss_by_bag:
    args:
      q: {type: Tensor, dtype: float64, shape: [N, D]}
      k: {type: Tensor, like: q}
      heat: {type: Tensor, like: q, shape: [1]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q, shape: [B]}}
    let:
      bag: segment(offsets, b)
      logit(i, j): heat[0] * dot(q[i], k[j])
    steps:
      - map:
          for: b in B
          write:
            out[b]: mean(log(sum(exp(logit(i, j)) for j in bag)) - logit(i, i) for i in bag)
    backward: derived
  sampled_loss:
    doc: Its keys are looked up, and a mask compares their ids with the query's.
    args:
      q: {type: Tensor, dtype: float64, shape: [N, D]}
      table: {type: Tensor, like: q, shape: [V, D]}
      wanted: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      drawn: {type: Tensor, dtype: int64, shape: [S], holds: index into table}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      draws: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within S}
    returns: {out: {like: q, shape: [N]}}
    let:
      others: segment(draws, b)
      good: dot(q[i], table[wanted[i]])
      score(j): dot(q[i], table[drawn[j]])
      top: detach(max(good, max(score(j) for j in others if drawn[j] != wanted[i])))
      mass: exp(good - top) + sum(exp(score(j) - top) for j in others if drawn[j] != wanted[i])
    steps:
      - map: {for: [b in B, "i in segment(offsets, b)"], write: {"out[i]": "log(mass) + top - good"}}
    backward: derived
