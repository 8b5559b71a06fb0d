format: 1
namespace: drawing
ops:
  drawn:
    doc: The same numbers, drawn one by one and in vectors.
    args: {x: {type: Tensor, dtype: float32, shape: [N, D]}, first: {type: int}, p: {type: float}}
    returns: {numbers: {like: x}, dropped: {like: x}}
    steps:
      - map: {for: [i in N, d in D], write: {numbers: "uniform(first, i, d)"}}
      - map: {for: i in N, write: {"dropped[i]": "dropout(x[i], p, first, i)"}}
