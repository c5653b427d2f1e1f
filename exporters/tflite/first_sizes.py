"""What the free sizes of a new model's inputs are until its caller resizes them. The model must allocate for those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from gir import sizes
from gir.errors import Decline
from gir.ir.graph import Graph
from gir.ir.node import Node
from gir.ops.convolution import Conv, ConvTranspose
from gir.ops.elementwise import Elementwise
from gir.ops.indexing import Concat, Split, Stack, Unstack, with_size
from gir.ops.layers import Dense, unactivated
from gir.ops.linalg import Product
from gir.ops.padding import BatchBlocks, DepthBlocks, Pad, SpaceToBatch, amounts
from gir.ops.reduction import TopK
from gir.ops.shapes import Expand, Reshaping
from gir.ops.subscripts import Window
from gir.sizes import Dim, Size

_TRIED = (*range(1, 33), *range(40, 257, 8), *range(288, 1025, 32), 2048, 4096, 8192, 16384)


class _Need(NamedTuple):
    relation: str  # "==", "<=" or "broadcast".
    left: Dim
    right: Dim

    def holds(self, chosen: Mapping[Size, int]) -> bool:
        left, right = at(self.left, chosen), at(self.right, chosen)
        if left is None or right is None:
            return False
        return (
            left <= right if self.relation == "<=" else left == right or (self.relation != "==" and 1 in (left, right))
        )

    @property
    def symbols(self) -> set[Size]:
        return sizes.symbols(self.left) | sizes.symbols(self.right)


def at(dim: Dim, chosen: Mapping[Size, int]) -> int | None:
    """The size, if these settle it."""
    try:
        size = dim if isinstance(dim, int) else sizes.substitute(dim, chosen)
    except (Decline, ValueError, ArithmeticError):
        return None
    return size if isinstance(size, int) else None


def first_sizes(graph: Graph) -> dict[Size, int]:
    """All begin at 1. The first need that fails is met by growing one size, or several alike, until none does."""
    chosen = {dim: 1 for value in graph.inputs for dim in value.shape or () if isinstance(dim, Size)}
    found = dict.fromkeys(need for node in graph.sorted() for need in _needs(node)) if chosen else {}
    needs = [need for need in found if need.left != need.right and need.symbols and need.symbols <= chosen.keys()]
    batches = {value.shape[0] for value in graph.inputs if value.shape}
    met: list[_Need] = []
    for need in needs:
        if not need.holds(chosen):
            trials = (chosen | change for change in _changes(need, met, chosen, batches))
            chosen = next((trial for trial in trials if all(each.holds(trial) for each in (need, *met))), chosen)
        met += [need] * need.holds(chosen)
    return chosen


def _changes(need: _Need, met: list[_Need], chosen: dict[Size, int], batches: set[Dim]) -> Iterator[dict[Size, int]]:
    own = [symbol for symbol in chosen if symbol in need.symbols]
    tied = need.symbols.union(
        *(other.symbols for other in met if other.relation != "<=" and other.symbols & need.symbols)
    )
    inner = [symbol for symbol in own if symbol not in batches]
    groups = [inner, *([symbol] for symbol in reversed(own)), [*tied - batches], [*tied]]
    stated = [size for dim in need[1:] if (size := at(dim, chosen)) and size > 0]
    numbers = [abs(factor) for dim in need[1:] if isinstance(dim, Size) for _, factor in dim.terms]
    for group in filter(None, groups):
        for size in sorted({*_TRIED, *stated, *numbers}):
            yield {symbol: max(size, chosen[symbol]) for symbol in group}


def _needs(node: Node) -> Iterator[_Need]:
    """What the kernels check while they are prepared."""
    op = unactivated(node.op)
    shapes = [value.shape for value in node.operands if value is not None and value.shape is not None]
    results = [value.shape for value in node.outputs if value.shape is not None]
    for result in results:
        yield from (_Need("<=", 1, dim) for dim in result if not isinstance(dim, int))
    if not (shapes and results) or len(shapes) < sum(value is not None for value in node.operands):
        return
    first, result = shapes[0], results[0]
    if isinstance(op, Elementwise | Expand):
        for p, q in combinations(shapes if isinstance(op, Elementwise) else [first, result], 2):
            yield from (_Need("broadcast", *pair) for pair in zip(p[::-1], q[::-1], strict=False))
    elif isinstance(op, Reshaping | DepthBlocks | Split | Unstack):
        yield _Need("==", sizes.product(first), sum(map(sizes.product, results)))
    elif isinstance(op, Concat | Stack):
        rest = [with_size(shape, op.axis) if isinstance(op, Concat) else shape for shape in shapes]
        yield from (_Need("==", *pair) for shape in rest[1:] for pair in zip(rest[0], shape, strict=False))
    elif isinstance(op, Conv | ConvTranspose):
        outputs, inputs, _ = op.filter_dims(shapes[1])
        yield _Need("==", first[-1], inputs * op.groups if isinstance(op, Conv) else outputs)
    elif isinstance(op, Product):
        yield _Need("==", first[-1 - op.transpose_a], shapes[1][-2 + op.transpose_b])
    elif isinstance(op, Dense) and first:
        yield _Need("==", first[-1], shapes[1][1])
    elif isinstance(op, TopK):
        yield _Need("<=", result[-1], first[-1])
    elif isinstance(op, Window):
        ends = zip(node.operands[1].entries(), result, first, strict=False)
        yield from (_Need("<=", start + length, size) for start, length, size in ends)
    elif isinstance(op, Pad) and op.mode != "constant":
        rows = zip(amounts(node.operands[1]), first, strict=False)
        yield from (_Need("<=", n + int(op.mode == "reflect"), size) for row, size in rows for n in row)
    elif isinstance(op, SpaceToBatch):
        axes = zip(amounts(node.operands[1]), first[1:], op.block, strict=False)
        yield from (_Need("==", (size + sum(row)) % block, 0) for row, size, block in axes)
    elif isinstance(op, BatchBlocks):
        yield _Need("==", first[0] % sizes.product(op.block), 0)
