"""The ops that blocks call: a plain-XLA reference, and kernels that stand in for it.

`reference/`, `cpu/` and `gpu/` each have a thin `Ops` class in `ops.py`, and a module for each kind of op behind it.
`checks/` compares any ops with the reference.
"""
