"""The table of a runtime's kernels: where they refuse, or get wrong, what their specification allows.

The element types that they are registered for are generated data, in each dialect's signatures. A test runs every row
on the runtime itself.
"""

from __future__ import annotations

import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gir import sizes
from gir.ir.traversal import upstream
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Node, Value

Row = TypeVar("Row", bound=Callable[["Node"], Any])

_MAX_UPSTREAM = 48


class Limit(NamedTuple):
    """A kind of native node that gir does not create."""

    name: str
    reason: str
    applies: Callable[[Node], object]
    runs: bool  # The kernel runs, and deviates. A model that has such a node may then have it rebuilt.


class Need(NamedTuple):
    """Sizes that a kernel refuses to be 0, although its operator has a meaning then."""

    name: str
    sizes: Callable[[Node], Iterable[Dim]]
    is_shortcut: bool  # Other operators can stand in, so even a conversion avoids it.
    on_request: bool  # It is worth having, so `--opset` or `--fast-math` accepts the need.


class Kernels:
    has_complex_numbers = False
    has_lists = True  # Or sequences.
    takes_defaults = True  # Callers may leave out an input that has one.
    plans_ahead = False  # It allocates for the inputs' shapes, and follows sizes that far only through int32.
    attention_hides_lowest = False  # A query whose mask is all the lowest float gets zeros, and not the values' mean.
    attends_from_opset = 0  # The first that has attention and rotary embeddings, if the format has them at all.
    compares_leniently = False  # Shapes that do not broadcast can compare as unequal.
    dilates_every_convolution = False  # Otherwise only plain ones in two dimensions.
    infers_untaken_branches = False  # It does not load a model where one cannot run.
    flushes_denormals = False  # Arithmetic takes and gives 0 for them.
    saturates_sums = False  # A sum of floats is the last finite one where it should be an infinity.
    skips_half_rounding = False  # It computes float16 in float32, and rounds only at a Cast.
    fuses_by_option = False  # Its layers have a bias and an activation of their own.
    knows_gelu_by_its_spelling = False  # Its converters fuse only `x/2 * (1 + erf(x c))` and `x/2 * erfc(-x * c)`.

    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        self.limits: defaultdict[str, list[Limit]] = defaultdict(list)
        self.needs: defaultdict[str, list[Need]] = defaultdict(list)
        self.fragile: defaultdict[str, list[Callable[[Node], object]]] = defaultdict(list)
        self.claimed: dict[str, list[str]] = {}
        self.shielded: defaultdict[str, list[Callable[[Node], object]]] = defaultdict(list)

    # Rows. Each decorates a function of a native node, whose name is the row's.

    def refuses(self, op_types: str, reason: str, runs: bool = False) -> Callable[[Row], Row]:
        return _adder(self.limits, op_types, lambda row: Limit(row.__name__, f"{self.runtime} {reason}", row, runs))

    def deviates(self, op_types: str, reason: str) -> Callable[[Row], Row]:
        return self.refuses(op_types, reason, runs=True)

    def needs_elements(
        self, op_types: str, is_shortcut: bool = False, on_request: bool = False
    ) -> Callable[[Row], Row]:
        return _adder(self.needs, op_types, lambda row: Need(row.__name__, row, is_shortcut, on_request))

    def is_fragile(self, op_type: str) -> Callable[[Row], Row]:
        """The answer depends on what the runtime can infer about the node, so no rule may touch it or its bodies."""
        return _adder(self.fragile, op_type, lambda row: row)

    def is_misoptimized_as_output(self, op_types: str) -> Callable[[Row], Row]:
        """The runtime's own optimizer gets it wrong if callers ask for it by name, so an Identity must bear that."""
        return _adder(self.shielded, op_types, lambda row: row)

    def overwrites(self, op_types: str, suffixes: str) -> None:
        """The runtime's own optimizer names new nodes after such a node, and takes no care that the names are free."""
        self.claimed.update(dict.fromkeys(op_types.split(), suffixes.split()))

    # Questions

    def limits_on(self, node: Node) -> list[Limit]:
        return [limit for limit in self.limits.get(node.op_type, ()) if not node.domain and limit.applies(node)]

    def must_stay(self, node: Node) -> bool:
        return not node.domain and any(applies(node) for applies in self.fragile.get(node.op_type, ()))

    def needs_shield(self, node: Node) -> bool:
        return node.op_type in self.shielded and any(applies(node) for applies in self.shielded[node.op_type])

    def may_be_empty(self, dims: Iterable[Dim], behind: Sequence[Node]) -> bool:
        """Whether one of the sizes may be 0 on inputs for which these nodes, and those that they need, do run."""
        unsure = {dim for dim in dims if not sizes.differ(dim, 0)}
        for node in islice(upstream(behind), _MAX_UPSTREAM if unsure else 0):
            for need in self.needs.get(node.op_type, ()) if not node.domain else ():
                for needed in need.sizes(node):
                    unsure = {dim for dim in unsure if not sizes.at_most(needed, dim)}
        return bool(unsure)


def _adder(table: defaultdict[str, list[Any]], op_types: str, entry: Callable[[Any], Any]) -> Callable[[Row], Row]:
    def add(row: Row) -> Row:
        for op_type in op_types.split():
            table[op_type].append(entry(row))
        return row

    return add


@cache
def kernels_of(dialect: str) -> Kernels:
    kernels: Kernels = importlib.import_module(f"gir.targets.{dialect}").kernels
    return kernels


def operand(node: Node, position: int = 0) -> Value:
    value = node.inputs[position]
    assert value is not None
    return value


def shape_at(node: Node, position: int) -> tuple[Dim, ...] | None:
    value = node.inputs[position] if position < len(node.inputs) else None
    return None if value is None else value.shape


def sizes_at(node: Node, position: int, axes: slice) -> tuple[Dim, ...]:
    """Some of an input's sizes. If its rank is not known, they are one of which nothing is known."""
    shape = shape_at(node, position)
    return (sizes.unknown(),) if shape is None else shape[axes]
