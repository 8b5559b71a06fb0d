# No built-in pattern sorts within a segment, so this file brings its own: sort_runs/.
format: 1
namespace: sorting

patterns:
  sort_runs:
    doc: Sort each run of the source into the same places of the target. The runs tile both.
    values: {first: int, length: int}
    reads: [source]
    writes: [target]

ops:
  sort_bags:
    doc: Sort the ids of each bag.
    reference: references.py:sort_bags
    args:
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      ids: {type: Tensor, dtype: [int32, int64], shape: [N]}
    returns:
      sorted_ids: {like: ids}
    steps:
      - sort_runs:
          for: b in B
          first: start(lengths, b)
          length: lengths[b]
          source: ids
          target: sorted_ids
    examples:
      - args: {lengths: [3, 2], ids: [9, 4, 7, 2, 1]}
        returns: {sorted_ids: [4, 7, 9, 1, 2]}
