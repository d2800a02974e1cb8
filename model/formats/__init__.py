"""What a weight format is, matrices that carry one, and rounding and decoding.

A new format is a value in `weight_format.py` or `catalog.py`, its decoding in `decoding.py`, and a kernel for each
back end's `products.py` in `model/ops/`.
"""
