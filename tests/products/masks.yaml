# One op with many masks. Each asks something else of the intervals that skip tiles.
format: 1
namespace: product_masks

ops:
  masked:
    args:
      q: {type: Tensor, dtype: float32, shape: [N, H, D]}
      v: {type: Tensor, like: q}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      groups: {type: Tensor, dtype: int64, shape: [N]}
      times: {type: Tensor, dtype: float32, shape: [N]}
      kind: {type: int}
      n: {type: int, holds: at least 1}
    returns: {out: {like: q}}
    let:
      chunks(j): kind == 0 and position(i) // n == position(j) // n
      dilated(j): kind == 1 and j <= i and (i - j) % n == 0
      alike(j): kind == 2 and groups[j] == groups[i]
      recent(j): kind == 3 and 0 <= times[i] - times[j] < n
      ring(j): kind == 4 and n <= (i - j) * (i - j) <= 9 * n
      apart(j): kind == 5 and not (j < i + n and j > i - n) and j != offsets[b]
      seen(j): chunks(j) or dilated(j) or alike(j) or recent(j) or ring(j) or apart(j)
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          write:
            out[i, h]: sum(dot(q[i, h], v[j, h]) * v[j, h] for j in segment(offsets, b) if seen(j))
    backward: derived
