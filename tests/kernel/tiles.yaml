# Steps that the CPU runs a tile at a time, with each operation that a tile has.
format: 1
namespace: tiles

ops:
  arithmetic:
    args:
      x: &integers {type: Tensor, dtype: [int32, int64], shape: [N]}
      y: *integers
      by: {type: int}
    returns:
      quotients: {like: x}
      mixed: {dtype: int64, shape: [N]}
      flags: {dtype: bool, shape: [N]}
    steps:
      - map:
          for: i in N
          write:
            quotients: x[i] // by
            mixed: min(x[i] % max(y[i], 1) * 3 - i, max(y[i], 7)) + (x[i - 1] if i > 0 else 5)
            flags: x[i] == y[i] or not (x[i] <= by and y[i] != 2)

  lookups:
    args:
      keys: {type: Tensor, dtype: [int32, int64], shape: [N], holds: at least 0}
      edges: {type: Tensor, dtype: [int32, int64], shape: [E + 1], holds: offsets}
      marked: {type: Tensor, dtype: bool, shape: [V]}
    returns:
      rests: {dtype: int64, shape: [N]}
    steps:
      - map:
          for: i in N
          write:
            rests: >-
              -1 if keys[i] < V and marked[keys[i]] else keys[i] - edges[search(edges, keys[i])]

  matrix:
    args:
      ids: {type: Tensor, dtype: [int32, int64], shape: [B, K], holds: at least 0}
    returns:
      thirds: {like: ids}
    steps:
      - map: {for: [b in B, k in K], write: {thirds: "ids[b, k] // 3 if ids[b, k] > 4 else 0"}}
