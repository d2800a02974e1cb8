"""The blocks that every family is built from, one file a kind, each beside its own frozen config.

Blocks are Flax modules that hold weights and no other state. They compute only through an `Ops`.
"""
