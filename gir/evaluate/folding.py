"""Evaluating an operator at compile time, on constants or on symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import MISFIT, Decline, require
from gir.ir.attributes import comparable
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Kind, Shape, Type
from gir.ops.base import Op
from gir.ops.movement import Movement
from gir.ops.sources import Identity
from gir.sizes import Size

if TYPE_CHECKING:
    from gir.ir.node import Node, Value

GROWTH_ALLOWANCE = 32 << 10  # Bytes that one fold may add to a file.
_WORK_ALLOWANCE = 1 << 24  # Operations that any fold may take, even during inference.
_WORK_PER_ELEMENT = 4096  # And more for each that it reads, which is enough for products of weights.
_EAGER_ELEMENTS = 1024  # Results up to this size are computed during inference.
_MAX_SYMBOLIC_ELEMENTS = 64
_MAX_LAZY_DEPTH = 16
_TENSOR = Kind.TENSOR
_FOLLOWED_TYPES = (dtypes.int64, dtypes.int32, dtypes.bool_)  # Narrower integers wrap, and symbols do not.
_LEAST_NORMAL = {np.dtype(np.float32): np.array(2.0**-126, np.float32), np.dtype(np.float64): np.array(2.0**-1022)}


def evaluate(op: Op, arrays: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    """Run an evaluator, and give each tensor that results its inferred element type."""
    with np.errstate(all="ignore"):
        results = op.evaluate(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        return list(map(_as_type, results, types))


def _as_type(result: Any, kind: Type) -> Any:
    if kind.kind is not _TENSOR:
        return result
    array = np.asarray(result)
    return array if kind.dtype is dtypes.unknown else array.astype(kind.dtype.numpy, copy=False)


def fold(
    op: Op,
    operands: Sequence[Value | None],
    types: Sequence[Type],
    max_bytes: int,
    node: Node | None = None,
    work_per_element: int = _WORK_PER_ELEMENT,
) -> list[Tensor]:
    """The results of a pure operator on constants, if they take at most `max_bytes`. Large ones are left lazy.

    If they stand in for a `node`, they are what its runtime would have computed.
    """
    require(op.foldable, "its unfolded form is what the model means to store")
    tensors = []
    for operand in operands:
        tensors.append(tensor := operand.tensor if operand else None)
        if operand is not None and tensor is None:
            raise Decline(f"its operand {operand.name!r} is not constant")
    shapes, size = [], 0
    for kind in types:
        require(kind.kind is _TENSOR, "a result is not a tensor")
        shapes.append(shape := kind.static_shape)
        size += kind.dtype.nbytes(math.prod(shape or ()))
    if None in shapes:
        require(sum(tensor.size for tensor in tensors if tensor) <= 16 * _EAGER_ELEMENTS, "its size is not known")
    require(size <= max_bytes, "its result would make the file larger")
    if types and shapes[0] is not None:
        _require_affordable(op, operands, types[0], work_per_element)

    if len(types) == 1 and (shape := shapes[0]) is not None and tensors and (first := tensors[0]) is not None:
        if op.keeps_bytes and first.size == math.prod(shape):
            return [first if first.shape == shape else first.reshape(shape)]
        is_large = math.prod(shape) > _EAGER_ELEMENTS and op.total and types[0].dtype.is_float
        if is_large and (depth := 1 + max(tensor.depth for tensor in tensors if tensor)) <= _MAX_LAZY_DEPTH:
            lazy = Tensor(types[0].dtype, shape, partial(_compute, op, tensors, types[0]))
            lazy.depth, lazy.recipe = depth, (op.key(), *map(comparable, tensors))
            return [lazy]
    flushes = node is not None and node.graph.dialect.kernels.flushes_denormals and not isinstance(op, Movement)
    seen = _flushed if flushes else list
    try:
        arrays = seen(evaluate(op, seen([tensor and tensor.numpy() for tensor in tensors]), types))
    except (IndexError, *MISFIT) as error:
        raise Decline(f"it fails on its constants: {error}") from error
    results = list(map(_own, arrays, types))
    require(sum([tensor.nbytes for tensor in results]) <= max_bytes, "its result would make the file larger")
    require(not any(map(Type.contradicts, [tensor.type for tensor in results], types)), "it is ill-typed")
    return results


def _require_affordable(op: Op, operands: Sequence[Value | None], kind: Type, work_per_element: int) -> None:
    read = [operand.tensor.size for operand in operands if operand and operand.tensor]
    try:
        work = op.overhead(read[0]) + op.flops(cast("Value", _Result(kind.shape or ())), *operands)
    except (Decline, IndexError, *MISFIT):
        return
    is_dear = isinstance(work, int) and work > _WORK_ALLOWANCE + work_per_element * sum(read)
    require(not is_dear, "computing it would take too long")


class _Result(NamedTuple):
    """All that `Op.flops` asks about a result, which has no `Value` yet."""

    dims: Shape


def _flushed(arrays: Sequence[Any]) -> list[Any]:
    flushed = list(arrays)
    for position, x in enumerate(arrays):
        if isinstance(x, np.ndarray) and x.dtype in _LEAST_NORMAL:
            denormal = np.abs(x) < _LEAST_NORMAL[x.dtype]
            if np.count_nonzero(denormal):
                flushed[position] = np.where(denormal, np.copysign(0, x), x)
    return flushed


def _compute(op: Op, tensors: list[Tensor | None], kind: Type) -> Array:
    result: Array = evaluate(op, [tensor and tensor.numpy() for tensor in tensors], [kind])[0]
    return result


def _own(array: Array, kind: Type) -> Tensor:
    # A view would keep its whole base, perhaps a mapped weight, in memory.
    dtype = dtypes.from_numpy(array.dtype) if kind.dtype is dtypes.unknown else kind.dtype
    return Tensor.owning(array if array.base is None else array.copy(), dtype)


def may_hold_sizes(kind: Type) -> bool:
    return kind.dtype is not dtypes.bool_ and _is_small(kind)


def _is_small(kind: Type) -> bool:
    if kind.dtype not in _FOLLOWED_TYPES or (shape := kind.static_shape) is None:
        return False
    return math.prod(shape) <= _MAX_SYMBOLIC_ELEMENTS


def propagate(op: Op, operands: Sequence[Value | None], outputs: Sequence[Value]) -> None:
    """Record on a pure node's outputs whatever can cheaply be known of their contents."""
    constant, sized = True, False
    for operand in operands:
        if operand is not None and operand._tensor is None:
            constant = False
            sized = sized or operand._entries is not None
    try:
        if (contents := op.contents(*operands)) is not None:
            _record(outputs[0], contents)
        elif constant:
            types = [value.type for value in outputs]
            limit = 1 << 62 if isinstance(op, Identity) else 8 * _EAGER_ELEMENTS
            for value, tensor in zip(outputs, fold(op, operands, types, limit, outputs[0].node, 0), strict=False):
                value._type, value._tensor, value._entries = tensor.type, tensor, None
        elif (sized or op.symbolic) and _is_small(outputs[0].type) and all(_is_small(y.type) for y in outputs[1:]):
            results = op.evaluate_sizes(*[operand and _as_sizes(operand, op.modular) for operand in operands])
            for value, result in zip(outputs, results if isinstance(results, tuple) else (results,), strict=False):
                _record(value, result)
    except (Decline, IndexError, *MISFIT):  # An index is data, and may be out of range in a branch never taken.
        pass


def _as_sizes(operand: Value, may_have_wrapped: bool) -> Array:
    if operand.tensor is not None:
        require(operand.tensor.size <= _EAGER_ELEMENTS, "too large to hold sizes")
        return operand.array()
    entries = operand.entries() if may_have_wrapped else operand.exact_entries()
    return np.array(entries, object).reshape(operand.type.static_shape or ())


def _record(value: Value, contents: Any) -> None:
    array = np.array(contents, object)
    array.flat[:] = [entry if isinstance(entry, Size) else _wrapped(int(entry), value.dtype) for entry in array.flat]
    if any(isinstance(entry, Size) for entry in array.flat):
        value._entries = array
    else:
        value._tensor, value._entries = Tensor.owning(array.astype(value.dtype.numpy), value.dtype), None


def _wrapped(number: int, dtype: DType) -> int:
    half = 1 << dtype.bits - 1
    return (number + half) % (2 * half) - half if dtype.is_integer and dtype.is_signed else number
