# The optimizers. Row `r` of table `t` is `w`, its summed gradient is `g`, and it becomes `new`.
format: 1
namespace: jagforge_tables
include: [step.yaml]

ops:
  sgd: {extends: table_step}

  adagrad:
    extends: table_step
    args:
      sum: &for_each_element
        {type: Tensor, dtype: float32, mutable: true, parts: t in T, shape: ["rows[t]", "widths[t]"]}
      eps: &eps {type: float, default: 1.0e-8, holds: at least 0.0}
    steps:
      - map:
          let:
            s: sum[t][r] + g * g
            new: w - lr * g / (sqrt(s) + eps)
          update: {"sum[t][r]": s}

  rowwise_adagrad:
    extends: table_step
    args:
      sum: &for_each_row
        {type: Tensor, dtype: float32, mutable: true, parts: t in T, shape: ["rows[t]"]}
      eps: *eps
      l2_decay: &off {type: float, default: 0.0, holds: at least 0.0}
      decoupled_decay: *off
      max_norm: *off
    steps:
      - map:
          let:
            d: g + l2_decay * w
            s: sum[t][r] + mean(d * d)
            moved: (1 - lr * decoupled_decay) * w - lr / (sqrt(s) + eps) * d
            new: moved * (max_norm / max(sqrt(dot(moved, moved)), max_norm) if max_norm > 0 else 1.0)
          update: {"sum[t][r]": s}

  adam:
    extends: table_step
    args:
      exp_avg: *for_each_element
      exp_avg_sq: *for_each_element
      beta1: {type: float, default: 0.9, holds: at least 0.0}
      beta2: {type: float, default: 0.999, holds: at least 0.0}
      eps: *eps
      weight_decay: *off
    require: {beta1 < 1 and beta2 < 1: beta1 and beta2 must be below 1}
    steps:
      - map:
          let:
            unbiased(beta): 1 / (1 - beta ** (earlier_steps[0] + 1.0))
            squares: g * g
            m: beta1 * exp_avg[t][r] + (1 - beta1) * g
            v: beta2 * exp_avg_sq[t][r] + (1 - beta2) * squares
            u: m * unbiased(beta1) / (sqrt(v * unbiased(beta2)) + eps) + weight_decay * w
            new: w - lr * u
          update: {"exp_avg[t][r]": m, "exp_avg_sq[t][r]": v}

  partial_rowwise_adam:
    extends: adam
    args: {exp_avg_sq: *for_each_row}
    steps: [map: {let: {squares: mean(g * g)}}]

  lamb:
    extends: adam
    steps:
      - map: &trusting
          let:
            trust(a, b): sqrt(a / b) if a > 0 and b > 0 else 1.0
            new: w - lr * trust(dot(w, w), dot(u, u)) * u

  partial_rowwise_lamb:
    extends: partial_rowwise_adam
    steps: [map: *trusting]

  lars:
    extends: table_step
    args:
      momentum_buffer: *for_each_element
      eta: {type: float, default: 0.001, holds: at least 0.0}
      momentum: {type: float, default: 0.9, holds: at least 0.0}
      weight_decay: *off
    steps:
      - map:
          let:
            trust(a, b): eta * a / (b + weight_decay * a) if a > 0 and b > 0 else 1.0
            scale: lr * trust(sqrt(dot(w, w)), sqrt(dot(g, g)))
            m: momentum * momentum_buffer[t][r] + scale * (g + weight_decay * w)
            new: w - m
          update: {"momentum_buffer[t][r]": m}
