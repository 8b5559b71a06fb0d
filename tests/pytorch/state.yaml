format: 1
namespace: state

ops:
  dropped:
    reference: state_references.py:dropped
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      p: {type: float, default: 0.0}
    returns: {y: {like: x}}
    steps: [map: {for: i in N, write: {"y[i]": "dropout(x[i], p, i)"}}]
    backward: derived

  dice:
    args: {sides: {type: Tensor, dtype: int64, shape: [N]}}
    returns: {rolls: {like: sides}}
    steps: [map: {for: i in N, write: {rolls: "int(uniform(i) * sides[i])"}}]

  descend:
    reference: state_references.py:descend
    args:
      table: {type: Tensor, dtype: [float32, bfloat16], shape: [R, D], mutable: true}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      grads: {type: Tensor, like: table, shape: [N, D]}
    steps:
      - map:
          for: r in distinct(ids)
          update: {"table[r]": "table[r] - sum(grads[i] for i in occurrences(r))"}
    examples:
      - args: {table: [[1.0], [2.0], [3.0]], ids: [2, 0, 2], grads: [[1.0], [0.5], [1.0]]}
        returns: {table: [[0.5], [2.0], [1.0]]}

  advance:
    args:
      counts: {type: Tensor, dtype: int64, shape: [N], holds: at least 0, mutable: true}
      steps: {type: "Tensor[]", dtype: int64, shape: [N], each: g in G}
      most: {type: int, default: 0}
    returns: {before: {like: counts}}
    steps:
      - map:
          for: i in N
          let: {noise: "int(uniform(i) * most) if most > 0 else 0"}
          write: {"before[i]": "counts[i]"}
          update: {"counts[i]": "counts[i] + sum(steps[g][i] for g in G) + noise"}

  groups:
    args: {keys: {type: Tensor, dtype: [int8, uint8, int32, uint32, int64], shape: [N]}}
    returns: {rank: &integers {dtype: int64, shape: [N]}, value: *integers, place: *integers}
    steps:
      - map:
          for: [r in distinct(keys), i in occurrences(r)]
          write: {"rank[i]": position(r), "value[i]": r, "place[i]": position(i)}
