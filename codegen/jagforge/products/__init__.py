"""Finds the products of matrices in a step, and plans its work in tiles.

One of the step's loops gives the *queries*. A tile of those goes through its *keys* a block at a
time, which is a *sweep*. A matmul is one product in one sweep; a softmax and its gradient are five
in two. Nothing here depends on a device.

terms    whether a sum is a product, and of which two operands
values   the nodes of a plan: what a tile holds
planner  expressions to nodes
outputs  stores to nodes
forms    tries each way to read a store, for the pass that picks the queries
plan     a step's loops, and the order of its sweeps
"""
