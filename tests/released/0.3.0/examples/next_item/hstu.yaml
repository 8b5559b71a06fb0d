# A block of HSTU is gate(x, attend(q, k, v), u), where u, q, k, v = project(x).
format: 1
namespace: next_item

ops:
  project:
    doc: A layer norm, and from it the gates, queries, keys and values.
    args:
      x: &rows {type: Tensor, dtype: &floats [float32, float64], shape: [N, W]}
      gain: &row {type: Tensor, like: x, shape: [W]}
      shift: *row
      weight: {type: Tensor, like: x, shape: [4, W, W]}
    returns: {u: {like: x}, q: {like: x}, k: {like: x}, v: {like: x}}
    let: &norm
      centred(row): row - mean(row)
      layer_norm(row, eps): centred(row) / sqrt(mean(centred(row) ** 2) + eps) * gain + shift
    steps:
      - map: {for: i in N, write: {"normed[i]": "layer_norm(x[i], 1.0e-5)"}}
      - map:
          for: i in N
          write:
            u[i]: silu(normed[i] @ weight[0].T)
            q[i]: silu(normed[i] @ weight[1].T)
            k[i]: silu(normed[i] @ weight[2].T)
            v[i]: silu(normed[i] @ weight[3].T)
    backward: derived
    reference: hstu.py:project

  attend:
    doc: >-
      Each bag is a history and then `targets` rows, all of which stand where its next item would.
      A row sees itself and the history before it, with a bias by distance and one by time.
    args:
      q: &heads {type: Tensor, dtype: *floats, shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q}
      times: &times {type: Tensor, dtype: int64, shape: [N], holds: at least 0}
      offsets: &bags {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      targets: &count {type: int, holds: at least 0}
      by_distance: {type: Tensor, like: q, shape: [P]}
      by_time: {type: Tensor, like: q, shape: [T]}
    returns:
      out: {like: q}
    require: &tables
      P > 0 and T > 0: a table of biases is empty
    let: &attention
      bag: segment(offsets, b)
      history: max(len(bag) - targets, 0)
      place(row): min(row - offsets[b], history)
      within(index, size): min(max(index, 0), size - 1)
      bucket(gap): int(log(float(max(gap, 1))) / 0.301)
      bias(distance, gap): by_distance[within(distance, P)] + by_time[within(bucket(gap), T)]
      weight(key, distance, time): >-
        silu(dot(q[i, h], key) / sqrt(float(D)) + bias(distance, times[i] - time))
    steps:
      - map:
          for: [b in B, i in bag, h in H]
          write:
            out[i, h]: >-
              sum(weight(k[j, h], place(i) - place(j), times[j]) * v[j, h]
              for j in range(offsets[b], i + 1) if position(j) < history or j == i)
    backward: derived
    reference: hstu.py:attend

  gate:
    doc: >-
      Norm, gate and drop out what was attended to, and add its projection to `x`. The norm's
      epsilon is large, since a short history's sum may be near 0.
    args:
      x: *rows
      attended: {type: Tensor, like: x}
      u: {type: Tensor, like: x}
      gain: *row
      shift: *row
      weight: {type: Tensor, like: x, shape: [W, W]}
      p: {type: float}
    returns:
      out: {like: x}
    let: *norm
    steps:
      - map: {for: i in N, write: {"gated[i]": "dropout(u[i] * layer_norm(attended[i], 1.0), p, i)"}}
      - map: {for: i in N, write: {"out[i]": "x[i] + gated[i] @ weight.T"}}
    backward: derived
    reference: hstu.py:gate

  # ---- Serving: a cache has room for L items of each of U users ---------------------------------

  recall:
    doc: What the cached items of each bag's user add to `attend`, if they come before the bag.
    args:
      q: *heads
      times: *times
      offsets: *bags
      targets: *count
      by_distance: {type: Tensor, like: q, shape: [P]}
      by_time: {type: Tensor, like: q, shape: [T]}
      users: &users {type: Tensor, dtype: int64, shape: [B], holds: index into keys}
      keys: &cached {type: Tensor, like: q, shape: [U, L, H, D]}
      values: *cached
      stamps: &stamps {type: Tensor, dtype: int64, shape: [U, L]}
      lengths: &lengths {type: Tensor, dtype: int64, shape: [U], holds: at least 0}
    returns:
      out: {like: q}
    require: *tables
    let:
      <<: *attention
      user: users[b]
    steps:
      - map:
          for: [b in B, i in bag, h in H]
          write:
            out[i, h]: >-
              sum(weight(keys[user, j, h], lengths[user] + place(i) - j, stamps[user, j])
              * values[user, j, h] for j in range(0, lengths[user]))
    reference: hstu.py:recall

  remember:
    doc: Append each bag's history, but not its targets, to its user's cache.
    args:
      k: {type: Tensor, dtype: *floats, shape: [N, row...]}
      v: {type: Tensor, like: k}
      times: *times
      offsets: *bags
      targets: *count
      users: *users
      keys: &changed {type: Tensor, like: k, shape: [U, L, row...], mutable: true}
      values: *changed
      stamps: {<<: *stamps, mutable: true}
      lengths: {<<: *lengths, mutable: true}
    let:
      user: users[b]
      items: range(offsets[b], offsets[b + 1] - targets)
      end: lengths[user] + position(i)
    steps:
      - map:
          for: [b in B, i in items]
          require:
            len(items) <= L - lengths[user]: user {user} has no room for {len(items)} more items
          update:
            keys[user, end]: k[i]
            values[user, end]: v[i]
            stamps[user, end]: times[i]
      - map: {for: b in B, update: {"lengths[user]": "lengths[user] + len(items)"}}
    reference: hstu.py:remember
