"""Tests the compiler on ops that nobody wrote.

`draw` makes an op's YAML from a seed, `batch` tries many ops on one back end,
and `command` is `python build.py random`. `products` draws attention and matmuls.
"""
