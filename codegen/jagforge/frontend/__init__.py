"""Turns YAML into graphs: resolves names, gives types, and reports each mistake where it stands.

`file.py` reads each op with `op.py`: its arguments, then its steps, each by its module in
`patterns/`. A result gets its type when a step writes it, since its shape may name a size that
this step finds. All of them append to the program of one `Draft`.

An expression is read with guards, which say when it fails and with what words. A step keeps its
guards. For a value that the host computes, `Draft.passed` moves them into a `Check` statement.
"""
