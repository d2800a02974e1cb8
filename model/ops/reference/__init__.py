"""Every op in plain XLA: right on any device, and what each kernel is tested against."""

from pallasite.model.ops.reference.ops import Ops
from pallasite.model.ops.reference.products import total
from pallasite.model.ops.reference.rowwise import Activation

__all__ = ["Activation", "Ops", "total"]
