# Each op takes another way through the CPU's schedules for rows.
format: 1
namespace: row_kernels
dtypes:
  index: [int32, int64]
ops:
  functions:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      y: {type: Tensor, like: x}
    returns:
      exp_x: {like: x}
      log_x: {like: x}
      tanh_x: {like: x}
      sigmoid_x: {like: x}
      erf_x: {like: x}
      log1p_x: {like: x}
      expm1_x: {like: x}
      sin_x: {like: x}
      cos_x: {like: x}
      softplus_x: {like: x}
      silu_x: {like: x}
      gelu_x: {like: x}
      pow_xy: {like: x}
    steps:
      - map:
          for: i in N
          write:
            exp_x[i]: exp(x[i])
            log_x[i]: log(x[i])
            tanh_x[i]: tanh(x[i])
            sigmoid_x[i]: sigmoid(x[i])
            erf_x[i]: erf(x[i])
            log1p_x[i]: log1p(x[i])
            expm1_x[i]: expm1(x[i])
            sin_x[i]: sin(x[i])
            cos_x[i]: cos(x[i])
            softplus_x[i]: softplus(x[i])
            silu_x[i]: silu(x[i])
            gelu_x[i]: gelu(x[i])
            pow_xy[i]: x[i] ** y[i]

  # Tables of dots, reductions along them, and a reduction of gathered rows, all under a condition.
  # An id of -1 must never be used, not even by what is hoisted.
  masked_attention:
    args:
      query: {type: Tensor, dtype: floating, shape: [B, D]}
      table: {type: Tensor, like: query, shape: [V, D]}
      ids: {type: Tensor, dtype: index, shape: [N]}
      offsets: {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
    returns:
      pooled: {like: query}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(offsets, b)
            score(i): dot(query[b], table[ids[i]])
            top: max(score(i) for i in bag if ids[i] >= 0)
            mass: sum(exp(score(i) - top) for i in bag if ids[i] >= 0)
          write:
            pooled[b]: sum(exp(score(i) - top) / mass * table[ids[i]] for i in bag if ids[i] >= 0)

  # Rows that are kept for a bag, stores at two levels, rows of two dtypes, and a sum of integers.
  spread:
    args:
      values: {type: Tensor, dtype: floating, shape: [N, D]}
      gain: {type: Tensor, dtype: floating, shape: [D]}
      offsets: {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
    returns:
      tops: {like: values, shape: [B, D]}
      scaled: {like: values}
      positive: {dtype: int64, shape: [B]}
    steps:
      - map:
          for: b in B
          write:
            tops[b]: max(values[i] for i in segment(offsets, b))
            positive[b]: sum(max(values[i]) > 0 for i in segment(offsets, b))
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            mass: sum(abs(values[j]) for j in segment(offsets, b))
          write:
            scaled[i]: gain * values[i] / (1 + mass) if values[i] > 0 else -position(i)

  # Pairs of rows: dots in groups, and a reduction of rows within another.
  pairs:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
    returns:
      pooled: {like: x, shape: [B, D]}
    steps:
      - map:
          for: b in B
          let:
            near(i): range(max(offsets[b], i - 8), i + 1)
            mixed(i): sum(sigmoid(dot(x[i], x[j])) * x[j] for j in near(i))
          write:
            pooled[b]: sum(tanh(mixed(i)) for i in segment(offsets, b))

  # Rows of the items of a list.
  items:
    args:
      tables: {type: "Tensor[]", each: t in T, dtype: floating, shape: ["R[t]", D]}
      model: {type: Tensor, dtype: floating, shape: [D]}
    returns:
      sums: {like: model, shape: [T, D]}
    steps:
      - map:
          for: t in T
          write:
            sums[t]: sum(tables[t][r] for r in R[t])
