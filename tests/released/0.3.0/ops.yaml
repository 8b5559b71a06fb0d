# The ops that jagforge ships. docs/language.md explains the syntax.
format: 1
namespace: jagforge
version: 0.3.0

include: [ops/*.yaml] # a file for each family of ops besides those below

dtypes:
  index: [int32, int64]

modules:
  tables: {of: fbgemm_gpu, from: jagforge_tables.fbgemm} # what TorchRec imports

ops:
  # ---- Permutes -------------------------------------------------------------------------------

  permute_1D_sparse_data:
    doc: >-
      Reorder, repeat or drop the segments of a jagged tensor. Output segment `p` is input segment
      `permute[p]`.
    replaces: fbgemm::permute_1D_sparse_data
    args:
      permute: {type: Tensor, dtype: index, shape: [P], flat: true, holds: index into lengths}
      lengths: {type: Tensor, dtype: index, shape: [S], flat: true, holds: lengths within N}
      values: {type: Tensor, dtype: any, shape: [N, ...]}
      weights: {type: "Tensor?", dtype: any, shape: [N, ...], default: null}
      permuted_lengths_sum:
        type: SymInt?
        default: null
        doc: The exact number of output rows. With it, the host need not wait for the device.
      inverse_permute:
        type: bool
        default: false
        variant: true
        doc: >-
          Send input segment `p` to position `permute[p]` instead, which undoes the plain call.
          `permute` must then be a true permutation.
    returns:
      new_lengths: {like: lengths, shape: [P]}
      new_values: {like: values, shape: [M, ...]}
      new_weights: {like: weights, shape: [M, ...]}
    require:
      P == S or not inverse_permute: >-
        permute has {P} entries, but inverse_permute needs one for each of the {S} segments
    let:
      source(p): inverse[p] if inverse_permute else permute[p]
    steps:
      - scatter:
          when: inverse_permute
          for: p in P
          at: permute[p]
          write: {inverse: p}
      - segment_copy:
          for: p in P
          from: start(lengths, source(p))
          length: lengths[source(p)]
          lengths_into: new_lengths
          total: {name: M, given: permuted_lengths_sum}
          copy: {new_values: values, new_weights: weights}
    backward: derived
    examples:
      - args: {permute: [2, 0, 2], lengths: [2, 1, 1], values: [10, 11, 20, 30]}
        returns: {new_lengths: [1, 2, 1], new_values: [30, 10, 11, 30]}
      - args:
          {permute: [2, 0, 1], lengths: [1, 2, 1], values: [30, 10, 11, 20], inverse_permute: true}
        returns: {new_lengths: [2, 1, 1], new_values: [10, 11, 20, 30]}

  permute_2D_sparse_data:
    doc: >-
      Reorder, repeat or drop the features of a batch. Output row `p` of `lengths` is input row
      `permute[p]`, and its values move with it.
    replaces: fbgemm::permute_2D_sparse_data
    args:
      permute: {type: Tensor, dtype: index, shape: [P], flat: true, holds: index into lengths}
      lengths: {type: Tensor, dtype: index, shape: [T, B], holds: lengths within N}
      values: &values {type: Tensor, dtype: any, shape: [N, ...]}
      weights: &weights {type: "Tensor?", dtype: any, shape: [N, ...], default: null}
      permuted_lengths_sum: &exact_total
        {type: "SymInt?", default: null, doc: The exact number of output rows.}
    returns:
      new_lengths: {like: lengths, shape: [P, B]}
      new_values: {like: values, shape: [M, ...]}
      new_weights: {like: weights, shape: [M, ...]}
    steps:
      - row_gather: {for: p in P, from: "lengths[permute[p]]", into: "new_lengths[p]"}
      - segment_copy: &move_features
          for: p in P
          from: start(lengths, permute[p] * B)
          length: start(lengths, (permute[p] + 1) * B) - start(lengths, permute[p] * B)
          total: {name: M, given: permuted_lengths_sum}
          copy: {new_values: values, new_weights: weights}
    backward: derived
    examples:
      - args: {permute: [1, 0], lengths: [[1, 0], [1, 2]], values: [10, 20, 30, 31]}
        returns: {new_lengths: [[1, 2], [1, 0]], new_values: [20, 30, 31, 10]}

  permute_2D_sparse_data_input1D:
    doc: As `permute_2D_sparse_data`, with the rows of `lengths` laid end to end.
    replaces: fbgemm::permute_2D_sparse_data_input1D
    args:
      permute:
        {type: Tensor, dtype: index, shape: [P], flat: true, holds: index below T}
      lengths: {type: Tensor, dtype: index, shape: [S], flat: true, holds: lengths within N}
      values: *values
      stride: {type: SymInt, holds: at least 0, doc: The bags in a row.}
      weights: *weights
      permuted_lengths_sum: *exact_total
    returns:
      new_lengths: {like: lengths, shape: [P * stride]}
      new_values: {like: values, shape: [M, ...]}
      new_weights: {like: weights, shape: [M, ...]}
    require:
      (S % stride == 0 if stride > 0 else S == 0): >-
        lengths has {S} entries, which is not a multiple of stride ({stride})
    let:
      B: stride
      T: S // stride if stride > 0 else 2147483647 # empty rows cannot be counted
    steps:
      - segment_copy: {for: p in P, from: "permute[p] * B", length: B, copy: {new_lengths: lengths}}
      - segment_copy: *move_features
    backward: derived
    examples:
      - args: {permute: [1, 0], lengths: [1, 0, 1, 2], values: [10, 20, 30, 31], stride: 2}
        returns: {new_lengths: [1, 2, 1, 0], new_values: [20, 30, 31, 10]}

  keyed_jagged_index_select_dim1:
    doc: For each key, pick the bags `indices` of its `batch_size` bags.
    replaces: fbgemm::keyed_jagged_index_select_dim1
    args:
      values: *values
      lengths: {type: Tensor, dtype: index, shape: [S], flat: true, holds: lengths within N}
      offsets: {type: Tensor, dtype: index, shape: [S + 1], doc: The prefix sums of `lengths`.}
      indices: {type: Tensor, dtype: index, shape: [J], holds: index below batch_size}
      batch_size: &size {type: SymInt, holds: at least 0}
      weights: *weights
      selected_lengths_sum: *exact_total
    returns_list: true
    returns:
      new_values: {like: values, shape: [M, ...]}
      new_lengths: {like: lengths, shape: [keys * J]}
      new_weights: {like: weights, shape: [M, ...]}
    require:
      (S % batch_size == 0 if batch_size > 0 else S == 0): >-
        lengths has {S} entries, which is not a multiple of batch_size ({batch_size})
    let:
      keys: S // max(batch_size, 1)
      bag: key * batch_size + indices[j]
    steps:
      - map:
          for: s in S + 1
          require:
            offsets[s] == start(lengths, s): >-
              offsets[{s}] is {offsets[s]}, but the lengths before it sum to {start(lengths, s)}
      - segment_copy:
          for: [key in keys, j in J]
          from: start(lengths, bag)
          length: lengths[bag]
          lengths_into: new_lengths
          total: {name: M, given: selected_lengths_sum}
          copy: {new_values: values, new_weights: weights}
    backward: derived
    examples:
      - args:
          values: [10, 20, 21, 30]
          lengths: [1, 2, 1, 0]
          offsets: [0, 1, 3, 4, 4]
          indices: [1, 1, 0]
          batch_size: 2
        returns: {new_values: [20, 21, 20, 21, 10, 30], new_lengths: [2, 2, 1, 0, 0, 1]}

  permute_pooled_embs_auto_grad:
    doc: >-
      Reorder blocks of columns. Output block `t` is input block `permute_list[t]`. The columns are
      dimension 1 of `pooled_embs`. A tensor without elements is returned in the shape that it has.
    replaces: fbgemm::permute_pooled_embs_auto_grad
    args:
      pooled_embs: {type: Tensor, dtype: any, shape: [B, sizes...]}
      offset_dim_list: &block_starts
        {type: Tensor, dtype: index, shape: [T + 1], flat: true, holds: offsets}
      permute_list: &block_numbers
        {type: Tensor, dtype: index, shape: [T], flat: true, holds: index below T}
      inv_offset_dim_list: {<<: *block_starts, doc: Where the blocks of the output start.}
      inv_permute_list: {<<: *block_numbers, doc: The inverse of `permute_list`.}
    returns:
      permuted: {like: pooled_embs}
    require:
      len(sizes) > 0 or B == 0: pooled_embs has 1 dimension, but must have at least 2
    let:
      D: product(sizes[:1])
      empty: B == 0 or product(sizes) == 0
      column: 0 if empty else product(sizes[1:]) # the elements of one column of one row
      first: offset_dim_list[permute_list[t]]
      width: offset_dim_list[permute_list[t] + 1] - first
      room: inv_offset_dim_list[t + 1] - inv_offset_dim_list[t]
    steps:
      - map:
          for: t in T
          require:
            empty or offset_dim_list[T] == D: >-
              offset_dim_list ends at {offset_dim_list[T]}, but pooled_embs has {D} columns
            inv_permute_list[permute_list[t]] == t: >-
              inv_permute_list[{permute_list[t]}] is {inv_permute_list[permute_list[t]]}, but must
              be {t} to undo permute_list
            room == width: inv_offset_dim_list gives block {t} {room} columns, but it has {width}
          write: {block_start: first * column, block_size: width * column, row_size: D * column}
      - segment_copy:
          for: [b in B, t in T]
          from: wrap(b * row_size[t] + block_start[t]) # below the size of pooled_embs
          length: block_size[t]
          merge: 2
          copy: {permuted: pooled_embs}
    backward: # its arguments hold the inverse, which a derived gradient would have to sort for
      pooled_embs: >-
        permute_pooled_embs_auto_grad(
          grad.permuted, inv_offset_dim_list, inv_permute_list, offset_dim_list, permute_list)
    examples:
      - args:
          pooled_embs: [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
          offset_dim_list: [0, 1, 3]
          permute_list: [1, 0]
          inv_offset_dim_list: [0, 2, 3]
          inv_permute_list: [1, 0]
        returns: {permuted: [[2.0, 3.0, 1.0], [5.0, 6.0, 4.0]]}

  expand_into_jagged_permute:
    doc: Spell out a permutation of segments, element by element.
    replaces: fbgemm::expand_into_jagged_permute
    args:
      permute: {type: Tensor, dtype: index, shape: [P], flat: true, holds: index below P}
      input_offset: {type: Tensor, dtype: index, shape: [P + 1], flat: true, holds: ascending}
      output_offset:
        {type: Tensor, dtype: index, shape: [P + 1], flat: true, holds: offsets within output_size}
      output_size: *size
    returns:
      sources: {like: input_offset, shape: [output_size], doc: The input element of each output.}
    let:
      length: input_offset[permute[p] + 1] - input_offset[permute[p]]
      room: output_offset[p + 1] - output_offset[p]
    steps:
      - map:
          for: p in P
          require:
            room == length: output_offset gives segment {p} {room} elements, but it has {length}
          write: {first: "input_offset[permute[p]]"}
      - segment_map:
          for: [p in P, "i in output_size, room at a time"]
          write: {sources: "wrap(first[p] + position(i))"} # below an entry of input_offset
    examples:
      - args: {permute: [1, 0], input_offset: [0, 2, 5], output_offset: [0, 3, 5], output_size: 5}
        returns: {sources: [2, 3, 4, 0, 1]}

  invert_permute:
    doc: Invert a permutation, so that `inverse[permute[p]]` is `p`.
    replaces: fbgemm::invert_permute
    args:
      permute: {type: Tensor, dtype: index, shape: [P], holds: index into permute}
    returns:
      inverse: {like: permute}
    steps:
      - scatter:
          for: p in P
          at: permute[p]
          write: {inverse: p}
    examples:
      - args: {permute: [2, 0, 1]}
        returns: {inverse: [1, 2, 0]}

  # ---- Row-wise sharding ----------------------------------------------------------------------

  block_bucketize_sparse_features:
    doc: >-
      Send each id to one of `my_size` ranks, for row-wise sharding. The outputs are ordered by
      rank, then by bag, then as they came. Ids are read as unsigned numbers of their own width.
    replaces: fbgemm::block_bucketize_sparse_features
    args:
      lengths:
        type: Tensor
        dtype: index
        shape: [B]
        flat: true
        holds: lengths summing to N
        doc: The bags of all features, feature after feature.
      indices: {type: Tensor, dtype: index, shape: [N]}
      bucketize_pos: {type: bool, doc: Return `new_pos`.}
      sequence: {type: bool, doc: Return `unbucketize_permute`.}
      block_sizes:
        type: Tensor
        dtype: index
        shape: [T]
        flat: true
        holds: at least 0
        doc: >-
          The ids per block, for each feature. Each rank owns a run of blocks. Ids past the last
          block, and so all ids if the size is 0, are dealt out by their remainder.
      my_size: {type: SymInt, holds: at least 1, doc: The number of ranks.}
      weights: {type: "Tensor?", dtype: any, shape: [N, ...], default: null}
      batch_size_per_feature:
        type: Tensor?
        dtype: index
        shape: [T]
        flat: true
        holds: lengths summing to B
        default: null
        doc: The bags of each feature. Without it, all features have equally many.
      max_B: {type: SymInt, default: -1, doc: A hint that the kernels have no need of.}
      block_bucketize_pos:
        type: Tensor[]?
        each: t in T
        dtype: index
        shape: ["edge_count[t]"]
        holds: offsets
        default: null
        doc: >-
          For each feature, the ids at which the ranks' shares begin, and where the last ends. With
          fewer than `my_size + 1` entries, the share that begins at the last entry has no end.
      keep_orig_idx: {type: bool, default: false, doc: Leave the ids as they are.}
      total_num_blocks:
        type: Tensor?
        dtype: index
        shape: [T]
        flat: true
        default: null
        doc: >-
          For each feature, a number above 0. It must be a multiple of `my_size` unless
          `block_bucketize_pos` is given. Without it, a block per rank.
      keep_orig_idx_per_feature:
        type: Tensor?
        dtype: bool
        shape: [T]
        flat: true
        default: null
        doc: Takes the place of `keep_orig_idx`.
    returns:
      new_lengths:
        like: lengths
        shape: [my_size * B]
        doc: Entry `rank * B + bag` counts the ids that the bag sends to the rank.
      new_indices: {like: indices, doc: Each id as its rank knows it.}
      new_weights: {like: weights}
      new_pos: {like: indices, when: bucketize_pos, doc: Each output's position in its input bag.}
      unbucketize_permute: {like: indices, when: sequence, doc: Where each input id went.}
    require:
      given(batch_size_per_feature) or (B % T == 0 if T > 0 else B == 0): >-
        lengths has {B} bags, which cannot be shared equally by the {T} features of block_sizes
    let:
      uneven: given(block_bucketize_pos)
      last_edge(t): block_bucketize_pos[t][edge_count[t] - 1]
      bags(t): batch_size_per_feature[t] if given(batch_size_per_feature) else B // T
      blocks(t): total_num_blocks[t] if given(total_num_blocks) else my_size
      keep(t): keep_orig_idx_per_feature[t] if given(keep_orig_idx_per_feature) else keep_orig_idx
    steps:
      - map:
          when: uneven or given(total_num_blocks)
          for: t in T
          require:
            uneven or blocks(t) > 0 and blocks(t) % my_size == 0: >-
              total_num_blocks[{t}] is {blocks(t)}, but must be a multiple of my_size ({my_size})
              and above 0
            blocks(t) > 0: total_num_blocks[{t}] is {blocks(t)}, but must be above 0
            not uneven or edge_count[t] > 0: block_bucketize_pos[{t}] is empty, but must start at 0
            not uneven or block_sizes[t] > 0 or edge_count[t] <= my_size or last_edge(t) > 0: >-
              block_bucketize_pos[{t}] ends at 0, but must end above 0 where block_sizes[{t}] is 0
      - partition:
          for:
            - t in T
            - bag in B, bags(t) at a time
            - i in N, lengths[bag] at a time
          let:
            u: unsigned(indices[i])
            blk: unsigned(block_sizes[t])
            G: unsigned(blocks(t))
            L: G // my_size # blocks per rank
            span: wrap(blk * L) # ids per rank
            edges: block_bucketize_pos[t]
            k: search(edges, u)
          cases:
            - when: uneven and blk == 0
              rank: search(edges, muldiv(u % G, last_edge(t), G))
              id: u // G
            - {when: uneven and k < my_size, rank: k, id: "u - edges[k]"}
            - {when: uneven, rank: u % my_size, id: u // my_size}
            - {when: overflows(blk * L), rank: 0, id: u}
            - {when: blk > 0 and u // span < my_size, rank: u // span, id: u % span}
            - {rank: u % G // L, id: u // G}
          bucket: rank
          buckets: my_size
          counts_into: new_lengths
          write:
            new_indices: wrap(u if keep(t) else id)
            new_pos: position(i)
          copy: {new_weights: weights}
          destination_into: unbucketize_permute
    backward: derived
    examples:
      - args:
          lengths: [3, 1]
          indices: [7, 2, 9, 4]
          bucketize_pos: true
          sequence: true
          block_sizes: [5]
          my_size: 2
        returns:
          new_lengths: [1, 1, 2, 0]
          new_indices: [2, 4, 2, 4]
          new_pos: [1, 0, 0, 2]
          unbucketize_permute: [2, 0, 3, 1]

  block_bucketize_sparse_features_inference:
    extends: block_bucketize_sparse_features
    doc: As `block_bucketize_sparse_features`, and can also return the rank of each input id.
    replaces: fbgemm::block_bucketize_sparse_features_inference
    args:
      return_bucket_mapping:
        {type: bool, default: false, before: keep_orig_idx, doc: Return `bucket_mapping`.}
    returns:
      bucket_mapping: {like: indices, when: return_bucket_mapping, doc: The rank of each input id.}
    steps:
      - partition: {bucket_into: bucket_mapping}
    examples:
      - args:
          lengths: [3]
          indices: [7, 2, 9]
          bucketize_pos: false
          sequence: false
          block_sizes: [5]
          my_size: 2
          return_bucket_mapping: true
        returns: {new_lengths: [1, 2], new_indices: [2, 2, 4], bucket_mapping: [1, 0, 1]}

  block_bucketize_sparse_features_2d_weights:
    extends: block_bucketize_sparse_features
    doc: As `block_bucketize_sparse_features`, with a row of weights for each id.
    replaces: fbgemm::block_bucketize_sparse_features_2d_weights
    args:
      weights: {type: Tensor, dtype: any, shape: [N, weights_dim]}
      weights_dim: {type: SymInt, default: 1, holds: at least 0, before: batch_size_per_feature}
    examples:
      - args:
          lengths: [2]
          indices: [7, 2]
          bucketize_pos: false
          sequence: false
          block_sizes: [5]
          my_size: 2
          weights: [[1.0, 2.0], [3.0, 4.0]]
          weights_dim: 2
        returns: {new_lengths: [1, 1], new_indices: [2, 2], new_weights: [[3.0, 4.0], [1.0, 2.0]]}

  populate_bucketized_permute:
    doc: Rebuild the `unbucketize_permute` of a bucketize from its bucket mapping.
    replaces: fbgemm::populate_bucketized_permute
    args:
      lengths: {type: Tensor, dtype: index, shape: [B], flat: true, holds: lengths summing to N}
      bucketized_lengths: {type: Tensor, dtype: index, shape: [C], flat: true}
      bucket_mapping: {type: Tensor, dtype: index, shape: [N], holds: index below ranks}
    returns:
      unbucketize_permute: {like: bucket_mapping}
    require:
      C == ranks * B: bucketized_lengths has {C} entries, which is not a multiple of the {B} bags
    let:
      ranks: C // max(B, 1)
    steps:
      - partition:
          for: [bag in B, "i in N, lengths[bag] at a time"]
          bucket: bucket_mapping[i]
          buckets: ranks
          counts_into: counts
          destination_into: unbucketize_permute
      - map:
          for: c in ranks * B
          require:
            bucketized_lengths[c] == counts[c]: >-
              bucketized_lengths[{c}] is {bucketized_lengths[c]}, but bucket_mapping sends
              {counts[c]} ids there
    examples:
      - args: {lengths: [2, 1], bucketized_lengths: [1, 0, 1, 1], bucket_mapping: [1, 0, 1]}
        returns: {unbucketize_permute: [1, 0, 2]}

  # ---- Index selects --------------------------------------------------------------------------

  batch_index_select_dim0:
    doc: Pick rows from several row-major tables that lie end to end in one tensor.
    replaces: fbgemm::batch_index_select_dim0
    args:
      inputs:
        type: Tensor
        dtype: any
        size: E
        parts: t in T
        shape: ["input_rows[t]", "input_columns[t]"]
      indices:
        type: Tensor
        dtype: index
        parts: t in T
        shape: ["input_num_indices[t]"]
        holds: index into inputs[t]
      input_num_indices: &per_table {type: "SymInt[]", shape: [T], holds: at least 0}
      input_rows: *per_table
      input_columns: *per_table
      permute_output_dim_0_1:
        type: bool
        default: false
        doc: >-
          Put the first pick of every table first, then the second of every table, and so on. All
          of `input_num_indices` must then be equal.
    returns:
      out:
        like: inputs
        parts: t in T
        shape: ["input_num_indices[t]", "input_columns[t]"]
        side_by_side: permute_output_dim_0_1
    steps:
      - row_gather:
          for: [t in T, "k in input_num_indices[t]"]
          from: inputs[t][indices[t][k]]
          into: out[t][k]
    backward: derived
    examples:
      - args:
          inputs: [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
          indices: [1, 0, 2, 2]
          input_num_indices: [2, 2]
          input_rows: [2, 3]
          input_columns: [2, 1]
          permute_output_dim_0_1: true
        returns: {out: [3.0, 4.0, 7.0, 1.0, 2.0, 7.0]}

  batch_index_select_dim0_tensor:
    extends: batch_index_select_dim0
    doc: As `batch_index_select_dim0`, with the three lists as tensors, best kept on the CPU.
    replaces: fbgemm::batch_index_select_dim0_tensor
    args:
      input_num_indices: &host_list {type: Tensor, on_host: true, shape: [T], holds: at least 0}
      input_rows: *host_list
      input_columns: *host_list
    examples:
      - args:
          inputs: [1.0, 2.0, 3.0, 4.0]
          indices: [1]
          input_num_indices: [1]
          input_rows: [2]
          input_columns: [2]
        returns: {out: [3.0, 4.0]}

  group_index_select_dim0:
    doc: >-
      Pick rows from each tensor of a list: `out[g]` is `input_group[g][indices_group[g]]`. The
      groups may differ in shape and dtype.
    replaces: fbgemm::group_index_select_dim0
    args:
      input_group: {type: "Tensor[]", each: g in G, dtype: any, shape: ["R[g]", ...]}
      indices_group:
        type: Tensor[]
        each: g in G
        dtype: index
        shape: ["K[g]"]
        holds: index into input_group[g]
    returns:
      out: {each: g in G, like: "input_group[g]", shape: ["K[g]", ...]}
    steps:
      - row_gather:
          for: [g in G, "k in K[g]"]
          from: input_group[g][indices_group[g][k]]
          into: out[g][k]
    backward: derived
    examples:
      - args: {input_group: [[[1.0, 2.0], [3.0, 4.0]], [7, 8, 9]], indices_group: [[1, 1], [2]]}
        returns: {out: [[[3.0, 4.0], [3.0, 4.0]], [9]]}
