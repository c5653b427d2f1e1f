"""How a target holds the element types that it lacks."""

from __future__ import annotations

from gir import dtypes
from gir.ir.tensor import Tensor
from gir.ir.types import Kind, Type
from gir.ops.complex_numbers import PART_DTYPES


def held_type(kind: Type, has_complex_numbers: bool = True) -> Type:
    """TensorFlow's quantized types are plain integers elsewhere, and a complex number may be a last axis of two."""
    if kind.dtype.is_quantized:
        return kind._replace(dtype=dtypes.from_numpy(kind.dtype.numpy))
    if kind.dtype.is_complex and kind.kind is Kind.TENSOR and not has_complex_numbers:
        return Type(PART_DTYPES[kind.dtype], None if kind.shape is None else (*kind.shape, 2))
    return kind


def held_tensor(tensor: Tensor) -> Tensor:
    return Tensor(held_type(tensor.type).dtype, tensor.shape, tensor.numpy) if tensor.dtype.is_quantized else tensor
