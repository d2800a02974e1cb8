"""The earlier place of `addressable`."""

from pallasite.model.ops.gpu.attention import addressable

__all__ = ["addressable"]
