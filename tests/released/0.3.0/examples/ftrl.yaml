# An optimizer of one's own, for embedding tables: Optimizer("ftrl", "ftrl.yaml", lr=0.1, l1=0.01).
#
# FTRL-Proximal (McMahan and others, "Ad Click Prediction: a View from the Trenches") keeps two sums
# for each element, from which the weight follows. A weight whose `z` is within `l1` is exactly zero.
format: 1
namespace: example
include: [{package: jagforge_tables, file: step.yaml}]

ops:
  ftrl:
    extends: table_step
    args:
      z: &state
        {type: Tensor, dtype: float32, mutable: true, parts: t in T, shape: ["rows[t]", "widths[t]"]}
      n: *state
      l1: {type: float, default: 0.0, holds: at least 0.0}
      l2: {type: float, default: 0.0, holds: at least 0.0}
      beta: {type: float, default: 1.0, holds: at least 0.0}
    steps:
      - map:
          require: {lr > 0: FTRL divides by the learning rate}
          let:
            new_n: n[t][r] + g * g
            new_z: z[t][r] + g - (sqrt(new_n) - sqrt(n[t][r])) / lr * w
            excess: new_z - min(max(new_z, -l1), l1)
            new: -excess / ((beta + sqrt(new_n)) / lr + l2)
          update: {"z[t][r]": new_z, "n[t][r]": new_n}
