"""What every neutral operator has: traits, a shape rule, an evaluator, a cost, and how its axes map."""

from __future__ import annotations

import enum
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform

from gir.errors import Decline, Lacking
from gir.ir.attributes import comparable
from gir.ir.types import Type, normalize_axis
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.graph import Graph
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder
    from gir.rewrite.patterns import OpPattern, PatternLike

Perm: TypeAlias = tuple[int, ...]
Types: TypeAlias = Type | Sequence[Type]
Values: TypeAlias = "Value | Sequence[Value]"


class Effect(enum.IntEnum):
    """What running a node involves, beyond computing outputs from operands. Higher is stricter."""

    PURE = 0
    FRESH = 1  # Gives something new each time or for each node: an input, a handle, a random draw.
    READS = 2  # Reads state, so its place in the order matters; it may go if unused.
    FLOW = 3  # Steers TF1 control flow.
    WRITES = 4  # Anything else, and whatever gir knows nothing about.


class Role(enum.Enum):
    """What becomes of an operand or result when an operator's data is transposed."""

    DATA = enum.auto()  # Transposed too; an operand of lower rank is first aligned as broadcasting would.
    PER_AXIS = enum.auto()  # Has an entry (or a row) for each axis, which are reordered.
    FIXED = enum.auto()  # Stays as it is.


class Permuted(NamedTuple):
    op: Op
    operands: tuple[Role, ...]
    results: tuple[Role, ...] = (Role.DATA,)


class Lane(NamedTuple):
    """An axis along which an operator treats each entry by itself and all alike, however many there are."""

    operands: tuple[int | None, ...]  # Where it lies in each. Those with None, and any further ones, lack it.
    results: tuple[int, ...]
    broadcasts: Container[int] = ()  # The positions of the operands that may have size 1 there.
    stated: tuple[int, int] | None = None  # An operand that spells out its size, and which entry of that does.


def lanes_beside(axes: Iterable[int], rank: int, operands: int = 1, results: int = 1, keeps: bool = True) -> list[Lane]:
    """Those of an operator that works along these axes of its first operands. Unless it `keeps` them, they go."""
    busy = {normalize_axis(axis, rank) for axis in axes}
    others = [axis for axis in range(rank) if axis not in busy]
    return [Lane((axis,) * operands, (axis if keeps else place,) * results) for place, axis in enumerate(others)]


def broadcast_axis(x: Value | None, axis: int, rank: int) -> int | None:
    """The axis of an operand that broadcasting lines up with this one of a tensor of that rank."""
    return None if x is None or axis + x.rank < rank else axis + x.rank - rank


class _Signature:
    """Shows an operator's parameters to `help`, and costs nothing until then."""

    def __get__(self, instance: object, op: type[Op]) -> Any:
        from inspect import Parameter, Signature

        kind, absent = Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty
        listed = [Parameter(name, kind, default=getattr(op, name, absent)) for name in op.parameters]
        return Signature(listed, __validate_parameters__=False)  # A required one may follow one with a default.


@dataclass_transform(frozen_default=True)
class Op:
    """A neutral operator. A subclass declares its parameters as annotated attributes, like a frozen dataclass.

    (Real dataclasses would add a tenth of a second to every start.) Each method takes the operands in order, with None
    for an optional one that is absent, and raises `Decline` for what it cannot do.
    """

    effect: ClassVar[Effect] = Effect.PURE
    commutative: ClassVar[bool] = False  # In its two operands.
    removable: ClassVar[bool] = True  # False for what belongs to a graph's interface.
    branches: ClassVar[bool] = False  # Only one output is live, so a control edge cannot stand in for a data edge.
    joins: ClassVar[bool] = False  # Runs when any one operand is live.
    frame_step: ClassVar[int] = 0  # +1 into a TF1 loop, -1 out of one.
    foldable: ClassVar[bool] = True  # False where the unfolded form is the point, as with quantized weights.
    total: ClassVar[bool] = False  # `evaluate` cannot fail on floats once `infer` has passed, so it can be put off.
    keeps_bytes: ClassVar[bool] = False  # The result is the first operand under another shape.
    symbolic: ClassVar[bool] = False  # `evaluate` also works on object arrays of `Dim`s.
    modular: ClassVar[bool] = False  # On integers it only moves, adds and multiplies, so wrapping can be put off.
    is_layer: ClassVar[bool] = False  # A convolution or a product: linear in each operand, and where the time goes.
    affine: ClassVar[bool] = False  # With constants for its other operands, it scales or shifts one.
    safe_in_half: ClassVar[bool] = False  # In 16 bits it neither overflows nor piles up rounding.
    passes_zeros: ClassVar[bool] = False  # For either zero, its results differ at most in the signs of zeros.
    blind_to_zeros: ClassVar[bool] = False  # They do not differ at all.
    never_negative_zero: ClassVar[bool] = False  # Nor is any of them -0.

    # The graphs that it runs: nested ones, or functions. One whose `owner` is the node is private to it.
    bodies: ClassVar[tuple[Graph, ...]] = ()
    parameters: ClassVar[tuple[str, ...]] = ()
    __signature__ = _Signature()

    def __init_subclass__(cls) -> None:
        declared = vars(cls).get("__annotations__") or cls.__annotations__
        new = (name for name, kind in declared.items() if "ClassVar" not in str(kind) and name not in cls.parameters)
        cls.parameters = (*cls.parameters, *new)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not (args or kwargs):
            return
        names = self.parameters
        if len(args) > len(names) or (kwargs and not kwargs.keys() <= set(names)):
            raise TypeError(f"{type(self).__name__} has the parameters ({', '.join(names)})")
        given = self.__dict__
        for position, value in enumerate(args):
            given[names[position]] = value
        given |= kwargs

    def infer(self, *operands: Any, **_: Any) -> Types:
        """The types of the results. Element types also follow from the format's signature, so this may decline."""
        raise Decline(f"{self.name} has no shape rule")

    def check(self, *operands: Any, **_: Any) -> None:
        """Raise `Misfit` if the operands' shapes prove that it fails, where `infer` does not look."""

    def contents(self, *operands: Any, **_: Any) -> Any:
        """For an operator whose result follows from its operands' types, such as Shape: that result, else None."""
        return None

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """The result, or a tuple of them, from numpy arrays. The caller casts each to its inferred element type."""
        raise Decline(f"{self.name} has no evaluator")

    def evaluate_sizes(self, *arrays: Any, **_: Any) -> Any:
        """Like `evaluate`, where some arrays are object arrays of `Dim`s."""
        if not self.symbolic:
            raise Decline(f"{self.name} does not work on symbolic sizes")
        return self.evaluate(*arrays)

    def flops(self, result: Value, *operands: Any, **_: Any) -> Dim:
        """Arithmetic operations, a multiply-add counting as two. Those that only move data have none."""
        return 0

    def overhead(self, elements: int) -> int:
        """At most what `evaluate` takes beyond `flops`, for so large a first operand. Folding is judged by both."""
        return sum(part.overhead(elements) for part in vars(self).values() if isinstance(part, Op))

    def permuted(self, perm: Perm, *operands: Any, **_: Any) -> Permuted | None:
        """The same computation on data that has been transposed by `perm`, if there is one."""
        return None

    def lanes(self, *operands: Any, **_: Any) -> list[Lane]:
        """The axes that can carry a batch through it unchanged."""
        return []

    def over_rows(self, b: Builder, rows: Rows, *operands: Any, **_: Any) -> Values:
        """The results for each row of a batch, along a further first axis, which some of the operands have too."""
        raise Decline(f"{self.name} has no form for many rows at once")

    def decompose(self, b: Builder, *operands: Any, **_: Any) -> Values:
        """The same results from simpler neutral operators, for a target that lacks this one."""
        raise Lacking(self.name)

    def effects(self) -> Effect:
        """`effect`, unless it depends on the parameters, as with an operator that holds graphs."""
        return self.effect

    @classmethod
    def of(cls, *operands: PatternLike, **parameters: Any) -> OpPattern:
        """A pattern for this operator or a subclass; see `gir.patterns`."""
        from gir.rewrite.patterns import OpPattern

        return OpPattern(cls, operands, parameters)

    @property
    def name(self) -> str:
        return type(self).__name__

    def replace(self, **parameters: Any) -> Self:
        return type(self)(**{**vars(self), **parameters})

    def key(self) -> Hashable:
        key: tuple[Any, ...] = (type(self),)
        for name in self.parameters:
            key += (comparable(getattr(self, name)),)
        return key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.key() == other.key()

    def __hash__(self) -> int:
        return hash(self.key())

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.parameters)})"


class LikeOperand(Op):
    """Its result has the element type and the shape of its first operand."""

    def infer(self, *operands: Any, **_: Any) -> Types:
        return Type(operands[0].dtype, operands[0].shape)


class AnyLayout(Op):
    """It works on transposed data, if its operands and results are treated as their roles say."""

    # Operands and results beyond those listed do not depend on the layout.
    operand_roles: ClassVar[tuple[Role, ...]] = (Role.DATA,)
    result_roles: ClassVar[tuple[Role, ...]] = (Role.DATA,)

    def permuted(self, perm: Perm, *operands: Any, **_: Any) -> Permuted | None:
        roles = self.operand_roles + (Role.FIXED,) * len(operands)
        return Permuted(self, roles[: len(operands)], self.result_roles)


class EachElement(Op):
    """Each element of its results follows from that of its first operand, and from further operands as a whole."""

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside((), x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self, x, *rows.shared(*others))


class Opaque(Op):
    """A node that gir does not model. It is kept as it is, and never folded."""

    reason: str = "gir does not know this operator"
    is_misfit: bool = False  # It is modelled, but cannot run on its operands.


OPAQUE = Opaque()
