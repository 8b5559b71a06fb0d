# What every optimizer extends. Its file sets `new`, and adds its states and its settings.
format: 1

ops:
  table_step:
    doc: Update each row that some key names, once, by the sum of its uses' gradients.
    args:
      weight:
        type: Tensor
        dtype: [float32, float16, bfloat16]
        mutable: true
        parts: t in T
        shape: ["rows[t]", "widths[t]"]
      grads: {type: Tensor, dtype: float32, shape: [G]}
      keys:
        type: Tensor
        dtype: int64
        shape: [N]
        holds: index below T * span
        doc: For each use of a row, `span` times its table plus its id.
      places:
        type: Tensor
        dtype: int64
        shape: [N]
        doc: The gradient of each use starts at `unit` times this.
      scales: {type: "Tensor?", dtype: float32, shape: [N], doc: What it is multiplied by.}
      rate: {type: Tensor, dtype: float64, shape: [1]}
      earlier_steps: {type: Tensor, dtype: int64, shape: [1]}
      rows: {type: "SymInt[]", shape: [T], holds: at least 0}
      widths: {type: "SymInt[]", shape: [T], holds: at least 0}
      span: {type: SymInt, holds: at least 1}
      unit: {type: SymInt, holds: at least 1}
      stochastic: {type: bool}
    steps:
      - map:
          for: key in distinct(keys)
          let:
            t: key // span
            r: key - t * span
            w: weight[t][r]
            use_scale(i): scales[i] if given(scales) else 1.0
            use_gradient(i): "grads[places[i] * unit : places[i] * unit + widths[t]]"
            g: sum(use_scale(i) * use_gradient(i) for i in occurrences(key))
            lr: approximate(rate[0])
            new: w - lr * g
          update:
            weight[t][r]: round_randomly(new, weight, key) if stochastic else new
