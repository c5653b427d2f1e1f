"""The type of a port: element type, symbolic shape and kind."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import GirError, Misfit, require
from gir.sizes import Dim

Shape: TypeAlias = tuple[Dim, ...]

_are_dims = frozenset({int, sizes.Size}).issuperset


class Kind(enum.Enum):
    TENSOR = "tensor"
    REFERENCE = "reference"
    RESOURCE = "resource"
    VARIANT = "variant"
    SEQUENCE = "sequence"
    OPTIONAL = "optional"
    MAP = "map"


class _Parts(NamedTuple):
    dtype: DType
    shape: Shape | None  # None when even the rank is unknown.
    kind: Kind
    element: Type | None  # What a resource, variant, sequence, optional or map holds.
    length: Dim | None  # How many elements a list or a sequence has.


class Type(_Parts):
    """What a value is: an element type, a symbolic shape and a kind, as in `Type(np.float32, ["batch", 3, None])`."""

    __slots__ = ()

    def __new__(
        cls,
        dtype: Any = dtypes.unknown,
        shape: Iterable[Dim | str | None] | None = None,
        kind: Kind = Kind.TENSOR,
        element: Type | None = None,
        length: Dim | None = None,
    ) -> Self:
        if type(dtype) is not DType:
            dtype = dtypes.of(dtype)
        if shape is not None and not (type(shape) is tuple and _are_dims(map(type, shape))):
            if isinstance(shape, str) or not isinstance(shape, Iterable):
                raise GirError(f"a shape is a list of sizes, such as ['batch', 3], not {shape!r}")
            shape = tuple(map(given_size, shape))
        return tuple.__new__(cls, (dtype, shape, kind, element, length))

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        shape = self.shape
        if shape is None or sizes.Size in map(type, shape):
            return None
        return shape  # type: ignore[return-value]

    def with_shape(self, shape: Shape | None) -> Type:
        return Type(self.dtype, shape, self.kind, self.element, self.length)

    def contradicts(self, other: Type) -> bool:
        """Whether no value can have both types."""
        if self == other:
            return False
        if self.dtype is not other.dtype and dtypes.unknown not in (self.dtype, other.dtype):
            return True
        if self.shape is None or other.shape is None or self.shape == other.shape:
            return False
        return len(self.shape) != len(other.shape) or any(
            isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(self.shape, other.shape, strict=True)
        )

    def join(self, other: Type) -> Type:
        """What is known of a value that has one type or the other."""
        element = self.element.join(other.element) if self.element and other.element else None
        dtype = other.dtype if self.dtype is dtypes.unknown else self.dtype
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return Type(dtype, None, self.kind, element)
        shape = tuple(a if a == b else sizes.unknown() for a, b in zip(self.shape, other.shape, strict=True))
        return Type(dtype, shape, self.kind, element)

    def __repr__(self) -> str:
        if self.element is not None:
            return f"{self.kind.value}<{self.element}>"
        text = f"{self.dtype}[{'...' if self.shape is None else ','.join(map(str, self.shape))}]"
        return text if self.kind is Kind.TENSOR else f"{self.kind.value}<{text}>"


def given_size(size: Any) -> Dim:
    """A size as users write it: a number, a name, or None or -1 for one that is free."""
    if isinstance(size, sizes.Size):
        return size
    if isinstance(size, Integral):
        return int(size) if int(size) >= 0 else sizes.unknown()
    if size is not None and not isinstance(size, str):
        raise GirError(f"a size is a whole number, a name or None, not {size!r}")
    return sizes.unknown() if size is None or size in ("?", "", "None") else sizes.symbol(size)


def unknown_shape(rank: int) -> Shape:
    return tuple(sizes.unknown() for _ in range(rank))


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape and shape != result:
            rank = max(len(shape), len(result))
            result = tuple(map(sizes.broadcast, pad_rank(result, rank), pad_rank(shape, rank)))
    return result


def pad_rank(shape: Shape, rank: int) -> Shape:
    """The shape as broadcasting sees it beside a tensor of that rank."""
    return (1,) * (rank - len(shape)) + shape


def require_equal(a: Dim, b: Dim, what: str) -> None:
    """For `Op.check`: two sizes that the operator needs to be equal."""
    if sizes.differ(a, b):
        raise Misfit(f"{what}: {a} is not {b}")


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank
