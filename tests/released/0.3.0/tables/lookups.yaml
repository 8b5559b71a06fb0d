# Lookups in many tables at once, and what an optimizer's step needs to know of them.
#
# All tables lie end to end in `weight`. The bags come feature by feature, and `tables` has the table
# of each feature.
format: 1
namespace: jagforge_tables

dtypes:
  index: [int32, int64]
  stored: [float32, float16, bfloat16]

ops:
  pool:
    doc: >-
      Sum the rows of each bag, times their `weights` if given, or take their mean. Each of the `batch`
      rows of the result has all features side by side.
    args:
      weight: &weight {type: Tensor, dtype: stored, parts: t in T, shape: ["rows[t]", "widths[t]"]}
      ids: &ids {type: Tensor, dtype: index, shape: [N]}
      offsets: {type: Tensor, dtype: index, shape: [F * batch + 1], holds: offsets within N}
      weights: &weights {type: "Tensor?", dtype: float32, shape: [N]}
      rows: &per_table {type: "SymInt[]", shape: [T], holds: at least 0}
      widths: *per_table
      tables: &per_feature {type: "SymInt[]", shape: [F], holds: at least 0}
      averages: {type: bool}
      batch: {type: SymInt, holds: at least 0}
    returns:
      pooled: {dtype: float32, parts: f in F, shape: [batch, "widths[tables[f]]"], side_by_side: true}
    let: &pooling
      row(t, i): weight[t][ids[i]]
      times(i): weights[i] if given(weights) else 1.0
      share(bag): 1.0 / max(len(bag), 1) if averages else 1.0
      pooled_bag(t, bag): share(bag) * sum(times(i) * row(t, i) for i in bag)
    steps:
      - map: &all_ids_in_bags
          for: once in 1
          let: {end: "offsets[len(offsets) - 1]"}
          require: {end == N: "the last offset is {end}, but there are {N} ids"}
      - map:
          for: [f in F, b in batch]
          write:
            pooled[f][b]: pooled_bag(tables[f], segment(offsets, f * batch + b))
    examples:
      - args:
          weight: [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
          ids: [0, 1, 1, 2, 0]
          offsets: [0, 2, 3, 3, 5]
          weights: null
          rows: [2, 3]
          widths: [2, 1]
          tables: [0, 1]
          averages: false
          batch: 2
        returns: {pooled: [4.0, 6.0, 0.0, 3.0, 4.0, 12.0]}

  pool_blocks:
    doc: >-
      As `pool`, for a variable batch. Block `f` of the result has `batches[f]` bags, from the bag
      `first_bags[f]` on, and the blocks lie end to end.
    args:
      weight: *weight
      ids: *ids
      offsets: &offsets {type: Tensor, dtype: index, shape: [K + 1], holds: offsets within N}
      weights: *weights
      rows: *per_table
      widths: *per_table
      tables: *per_feature
      averages: {type: bool}
      batches: *per_feature
      first_bags: *per_feature
    returns:
      pooled: {dtype: float32, parts: f in F, shape: ["batches[f]", "widths[tables[f]]"]}
    let: *pooling
    steps:
      - map: *all_ids_in_bags
      - map:
          for: [f in F, "b in batches[f]"]
          write:
            pooled[f][b]: pooled_bag(tables[f], segment(offsets, first_bags[f] + b))
    examples:
      - args:
          weight: [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
          ids: [0, 1, 1, 2, 0]
          offsets: [0, 2, 3, 5]
          weights: null
          rows: [2, 3]
          widths: [2, 1]
          tables: [1, 0]
          averages: true
          batches: [1, 2]
          first_bags: [2, 0]
        returns: {pooled: [6.0, 2.0, 3.0, 3.0, 4.0]}

  look_up:
    doc: The row of each id, in tables of one width. Feature `f` has the ids from `ends[f]` on.
    args:
      weight: {type: Tensor, dtype: stored, parts: t in T, shape: ["rows[t]", width]}
      ids: *ids
      ends: {type: Tensor, dtype: index, shape: [F + 1], holds: offsets within N}
      rows: *per_table
      width: {type: SymInt, holds: at least 0}
      tables: *per_feature
    returns:
      found: {dtype: float32, shape: [N, width]}
    steps:
      - map:
          for: once in 1
          require:
            ends[F] == N: the last offset is {ends[F]}, but there are {N} ids
      - map:
          for: [f in F, "i in segment(ends, f)"]
          write:
            found[i]: weight[tables[f]][ids[i]]
    examples:
      - args: {weight: [1.0, 2.0, 3.0], ids: [0, 1, 0], ends: [0, 1, 3], rows: [1, 2], width: 1, tables: [0, 1]}
        returns: {found: [[1.0], [3.0], [2.0]]}

  uses:
    doc: >-
      For each id: its key, which is `span` times its table plus the id; the place of its gradient; and,
      with `averages`, its share of the bag. The bags come in blocks. The first of block `f` has its
      gradient at `origins[f]`, and each other `strides[f]` further on.
    args:
      ids: {type: Tensor, dtype: index, shape: [N], holds: index below span}
      offsets: *offsets
      span: {type: SymInt, holds: at least 0}
      tables: *per_feature
      batches: *per_feature
      origins: *per_feature
      strides: *per_feature
      averages: {type: bool}
    returns:
      keys: {dtype: int64, shape: [N]}
      places: {dtype: int64, shape: [N]}
      shares: {dtype: float32, shape: [N], when: averages}
    steps:
      - segment_map:
          for: [f in F, "k in K, batches[f] at a time"]
          write:
            first_keys: tables[f] * span
            bag_places: origins[f] + position(k) * strides[f]
      - segment_map:
          for: [k in K, "i in N, len(segment(offsets, k)) at a time"]
          write:
            keys: first_keys[k] + ids[i]
            places: bag_places[k]
            shares: 1.0 / len(segment(offsets, k))
    examples:
      - args:
          ids: [3, 1, 2]
          offsets: [0, 2, 2, 3]
          span: 10
          tables: [0, 4]
          batches: [1, 2]
          origins: [0, 5]
          strides: [5, 2]
          averages: true
        returns: {keys: [3, 1, 42], places: [0, 0, 7], shares: [0.5, 0.5, 1.0]}

  score_uses:
    doc: The dot product of each use's row with its gradient, which starts at `unit` times its place.
    args:
      weight: *weight
      grads: {type: Tensor, dtype: float32, shape: [G]}
      keys: {type: Tensor, dtype: int64, shape: [N], holds: index below T * span}
      places: {type: Tensor, dtype: int64, shape: [N]}
      rows: *per_table
      widths: *per_table
      span: {type: SymInt, holds: at least 1}
      unit: {type: SymInt, holds: at least 1}
    returns:
      scores: {dtype: float32, shape: [N]}
    steps:
      - map:
          for: i in N
          let:
            t: keys[i] // span
            at: places[i] * unit
          write:
            scores[i]: "dot(weight[t][keys[i] - t * span], grads[at : at + widths[t]])"
    examples:
      - args:
          weight: [1.0, 2.0, 3.0, 4.0, 5.0]
          grads: [1.0, 10.0, 2.0]
          keys: [1, 2]
          places: [0, 2]
          rows: [2, 1]
          widths: [2, 1]
          span: 2
          unit: 1
        returns: {scores: [43.0, 10.0]}
