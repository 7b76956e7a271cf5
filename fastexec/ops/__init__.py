"""Custom ops that cost little more than their kernels."""

from fastexec.ops.op import CustomOp, custom_op, definition_of, direct_call

__all__ = ["CustomOp", "custom_op", "definition_of", "direct_call"]
