# Joining, splitting and regrouping. ops.yaml includes this file.
format: 1

replacements:
  fbgemm::kt_regroup_arguments:
    schema: >-
      (Tensor embs, str[][] keys, int[][] lengths, str[][] groups) -> (Tensor, Tensor, Tensor, int[])
    function: keyed_tensors.py:regroup_arguments
    # FBGEMM's fake function gives these index tensors the dtype of `embs`, which our op refuses.
    goes_with: fbgemm::permute_multi_embedding
  fbgemm::regroup_keyed_tensor:
    schema: (Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups) -> Tensor[]
    function: keyed_tensors.py:regroup

ops:
  jagged_concat:
    doc: >-
      Join jagged tensors bag by bag: bag `b` of the result is bag `b` of each input, in order. The
      result has as many rows as all inputs, so zeros follow its last bag if some rows are in none.
    reference: regrouping.py:jagged_concat
    args:
      values: {type: "Tensor[]", each: g in G, dtype: any, shape: ["N[g]", ...]}
      offsets:
        {type: "Tensor[]", each: g in G, dtype: index, shape: [B + 1], holds: "offsets within N[g]"}
    returns:
      joined: {like: values, shape: [sum(N), ...]}
      joined_offsets: {like: "offsets[0]", shape: [B + 1]}
    let:
      plus_start(rows, g): rows + offsets[g][b]
    steps:
      - multi_copy:
          for: [b in B, g in G]
          source: values
          item: g
          from: offsets[g][b]
          length: offsets[g][b + 1] - offsets[g][b]
          into: joined
      - map:
          for: b in B + 1
          write: {joined_offsets: "fold(plus_start, 0, G)"}
    backward: derived
    examples:
      - args: {values: [[1, 2, 3], [7, 8]], offsets: [[0, 2, 3], [0, 1, 2]]}
        returns: {joined: [1, 2, 7, 3, 8], joined_offsets: [0, 3, 5]}

  jagged_split:
    doc: Undo `jagged_concat`, given the offsets of the parts.
    reference: regrouping.py:jagged_split
    args:
      values: {type: Tensor, dtype: any, shape: [N, ...]}
      offsets: {type: "Tensor[]", each: g in G, dtype: index, shape: [B + 1], holds: offsets}
      sizes:
        type: SymInt[]?
        default: null
        holds: at least 0
        doc: The exact rows of each part. With them, the host need not wait for the device.
    returns:
      parts: {each: g in G, like: values, shape: ["M[g]", ...]}
    let:
      length: offsets[g][b + 1] - offsets[g][b]
      plus_rows(rows, g): rows + offsets[g][B]
      rows: fold(plus_rows, 0, G)
    steps:
      - map:
          for: once in 1
          require:
            rows <= N: the parts have {rows} rows, but values has only {N}
      - map:
          for: [b in B, g in G]
          write: {lengths: length}
      - cumulative_sum: {of: lengths, sums: before, into: starts}
      - multi_copy:
          for: [g in G, b in B]
          source: values
          from: starts[b * G + g]
          length: length
          total: {name: M, given: sizes}
          into: parts
    backward: derived
    examples:
      - args: {values: [1, 2, 7, 3, 8], offsets: [[0, 2, 3], [0, 1, 2]]}
        returns: {parts: [[1, 2, 3], [7, 8]]}

  permute_multi_embedding:
    doc: >-
      Regroup blocks of columns from one list of tensors into another. A block may be taken several
      times, or never. Columns that no block fills are zeros.
    replaces: fbgemm::permute_multi_embedding
    reference: regrouping.py:permute_multi_embedding
    args:
      pooled_embs: {type: "Tensor[]", each: i in G, dtype: any, shape: [B, "W[i]", ...]}
      permutes:
        type: Tensor
        dtype: index
        shape: [P, 6]
        doc: >-
          For each block: its input, its output, its first column in each, its width, and a link
          that the kernels have no need of.
      in_shapes: {type: Tensor, dtype: index, shape: [G], doc: Not read.}
      out_shapes: {type: Tensor, dtype: index, shape: [H], doc: Not read.}
      out_lengths: {type: "SymInt[]", shape: [H], holds: at least 0, doc: The columns of each output.}
    returns:
      regrouped: {each: o in H, like: pooled_embs, shape: [B, "out_lengths[o]", ...]}
    let:
      input(p): permutes[p, 0]
      output(p): permutes[p, 1]
      first(p): permutes[p, 2]
      column(p): permutes[p, 3]
      width(p): permutes[p, 4]
    steps:
      - segment_sort:
          for: p in P
          require:
            0 <= input(p) < G: permutes[{p}] names input {input(p)}, but there are {G}
            0 <= output(p) < H: permutes[{p}] names output {output(p)}, but there are {H}
            0 <= first(p) and width(p) <= W[input(p)] - first(p): >-
              permutes[{p}] takes {width(p)} columns from column {first(p)}, but input {input(p)}
              has {W[input(p)]}
            0 <= column(p) and 0 <= width(p) <= out_lengths[output(p)] - column(p): >-
              permutes[{p}] puts {width(p)} columns at column {column(p)}, but output {output(p)}
              has {out_lengths[output(p)]}
          key: output(p) * sum(out_lengths) + column(p) if width(p) > 0 else -1
          order_into: order
      - map:
          for: k in P
          let:
            p: order[k]
            q: order[k - 1]
            free: column(q) + width(q) if k > 0 and width(q) > 0 and output(q) == output(p) else 0
          require:
            free <= column(p): permutes[{q}] and permutes[{p}] fill the same columns
          write: {gap: column(p) - free if width(p) > 0 else 0}
      - multi_copy:
          # Each block of an output has two runs: the zeros before it, and its columns.
          for: [o in H, k in P, is_block in 2]
          let: {p: "order[k]"}
          cases:
            - {when: output(p) != o, source: 0, start: 0, taken: 0, room: 0}
            - {when: is_block == 0, source: 0, start: 0, taken: 0, room: "gap[k]"}
            - {source: input(p), start: first(p), taken: width(p), room: width(p)}
          source: pooled_embs
          axis: 1
          item: source
          from: start
          length: taken
          repeat_to: room
          into: regrouped
    backward: derived
    examples:
      - args:
          pooled_embs: [[[1.0, 2.0, 3.0]], [[4.0, 5.0]]]
          permutes: [[1, 0, 0, 0, 2, 0], [0, 0, 0, 2, 1, 0], [0, 1, 1, 0, 2, 0]]
          in_shapes: [3, 2]
          out_shapes: [3, 2]
          out_lengths: [3, 2]
        returns: {regrouped: [[[4.0, 5.0, 1.0]], [[2.0, 3.0]]]}

  # For keyed_tensors.py. `torch.tensor` would do, but torch.export loses a constant that is made
  # while it decomposes an op. Programs that were saved after that call this one by name.
  _int32_tensor:
    args:
      beside: {type: Tensor, dtype: any, shape: [sizes...], doc: Gives the device.}
      numbers: {type: "int[]", shape: [N]}
    returns:
      tensor: {dtype: int32, shape: [N]}
    steps:
      - map: {for: i in N, write: {tensor: "numbers[i]"}}
    examples:
      - args: {beside: [0.5], numbers: [4, -2]}
        returns: {tensor: [4, -2]}

  permute_pooled_embs_auto_grad_split:
    extends: permute_pooled_embs_auto_grad
    doc: The same as `permute_pooled_embs_auto_grad`. Column-wise sharding calls it by this name.
    replaces: fbgemm::permute_pooled_embs_auto_grad_split
    reference: regrouping.py:permute_pooled_embs_auto_grad_split
    examples:
      - args:
          pooled_embs: [[1.0, 2.0, 3.0]]
          offset_dim_list: [0, 1, 3]
          permute_list: [1, 0]
          inv_offset_dim_list: [0, 2, 3]
          inv_permute_list: [1, 0]
        returns: {permuted: [[2.0, 3.0, 1.0]]}

  reorder_batched_ad_lengths:
    doc: Reorder bags' lengths from request, feature, ad to feature, request, ad.
    replaces: fbgemm::reorder_batched_ad_lengths
    reference: regrouping.py:reorder_batched_ad_lengths
    args:
      cat_ad_lengths: {type: Tensor, dtype: any, shape: [S, ...]}
      batch_offsets: &requests
        type: Tensor
        dtype: index
        shape: [B + 1]
        holds: offsets within num_ads_in_batch
        doc: The ads before each request, and then all.
      num_ads_in_batch: &ads {type: SymInt, holds: at least 0}
      broadcast_lengths: &broadcast
        type: bool
        default: false
        doc: A request has one bag for each feature, which is repeated for each of its ads.
      max_batch_size:
        {type: SymInt, default: 0, doc: "If above 0, each feature is padded with zeros to so many."}
    returns:
      reordered: {like: cat_ad_lengths, shape: [T * room, ...]}
    require:
      S == T * bags: cat_ad_lengths has {S} entries, which is not a multiple of {bags}
      room >= num_ads_in_batch: >-
        max_batch_size is {max_batch_size}, but num_ads_in_batch is {num_ads_in_batch}
    let:
      bags: B if broadcast_lengths else num_ads_in_batch # of one feature
      T: S // max(bags, 1)
      room: max_batch_size if max_batch_size > 0 else num_ads_in_batch
      ads: wrap(batch_offsets[b + 1] - batch_offsets[b])
    steps:
      - map:
          for: once in 1
          require:
            batch_offsets[B] == num_ads_in_batch: >-
              batch_offsets ends at {batch_offsets[B]}, but num_ads_in_batch is {num_ads_in_batch}
      - multi_copy:
          for: [t in T, b in B + 1]
          cases: # nothing wraps, as `first` is at most S
            - when: b < B and not broadcast_lengths
              first: wrap(batch_offsets[b] * T + t * ads)
              taken: ads
              rows: ads
            - {when: b < B, first: wrap(b * T + t), taken: 1, rows: ads}
            - {first: 0, taken: 0, rows: room - num_ads_in_batch}
          source: cat_ad_lengths
          from: first
          length: taken
          repeat_to: rows
          at: wrap(t * room + batch_offsets[b])
          into: reordered
    backward: derived
    examples:
      - args: {cat_ad_lengths: [1, 2, 3, 4, 5, 6], batch_offsets: [0, 2, 3], num_ads_in_batch: 3}
        returns: {reordered: [1, 2, 5, 3, 4, 6]}
      - args:
          cat_ad_lengths: [1, 2, 3, 4]
          batch_offsets: [0, 2, 3]
          num_ads_in_batch: 3
          broadcast_lengths: true
        returns: {reordered: [1, 1, 3, 2, 2, 4]}

  reorder_batched_ad_indices:
    doc: Reorder bags from request, feature, ad to feature, request, ad.
    replaces: fbgemm::reorder_batched_ad_indices
    reference: regrouping.py:reorder_batched_ad_indices
    args:
      cat_ad_offsets: {type: Tensor, dtype: index, shape: [S + 1], doc: Of the bags as they come.}
      cat_ad_indices: {type: Tensor, dtype: any, shape: [N, ...]}
      reordered_cat_ad_offsets: {type: Tensor, dtype: index, shape: [R + 1], doc: Of the result.}
      batch_offsets: *requests
      num_ads_in_batch: *ads
      broadcast_indices: *broadcast
      num_indices_after_broadcast:
        {type: SymInt, default: -1, doc: "With `broadcast_indices`, the rows of the result."}
    returns:
      reordered:
        like: cat_ad_indices
        shape: [num_indices_after_broadcast if broadcast_indices else N, ...]
    require:
      R == T * num_ads_in_batch: >-
        reordered_cat_ad_offsets has {R} bags, which is not a multiple of num_ads_in_batch
        ({num_ads_in_batch})
      not broadcast_indices or num_indices_after_broadcast >= 0: >-
        broadcast_indices needs num_indices_after_broadcast
    let:
      T: R // max(num_ads_in_batch, 1)
      ads: wrap(batch_offsets[b + 1] - batch_offsets[b])
      # No number of a bag wraps, as it is at most R or the number of iterations.
      bag: wrap(b * T + t) if broadcast_indices else wrap(batch_offsets[b] * T + t * ads)
      taken: cat_ad_offsets[bag + (1 if broadcast_indices else ads)] - cat_ad_offsets[bag]
      rows: taken * ads if taken != 0 and broadcast_indices else taken # finds `taken` once
      new_bag(b): wrap(t * num_ads_in_batch + (batch_offsets[b] if b < B else num_ads_in_batch))
      new_start: reordered_cat_ad_offsets[new_bag(b)] if t > 0 or b > 0 else 0
      room: reordered_cat_ad_offsets[new_bag(b + 1)] - new_start
    steps:
      - multi_copy:
          for: [t in T, b in B]
          require:
            room == rows: >-
              reordered_cat_ad_offsets gives feature {t} of request {b} {room} ids, but it has {rows}
          source: cat_ad_indices
          from: cat_ad_offsets[bag]
          length: taken
          repeat_to: rows
          at: new_start
          into: reordered
    backward: derived
    examples:
      - args:
          cat_ad_offsets: [0, 1, 3, 4, 5]
          cat_ad_indices: [10, 20, 21, 30, 40]
          reordered_cat_ad_offsets: [0, 1, 2, 4, 5]
          batch_offsets: [0, 1, 2]
          num_ads_in_batch: 2
        returns: {reordered: [10, 30, 20, 21, 40]}
