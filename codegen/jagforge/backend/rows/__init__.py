"""What the CPU's and CUDA's generators share, for a step that computes on rows.

tree      the step's stores as one expression
scope     what has a name at one point of a kernel
liveness  when a value that is computed early is needed
"""
