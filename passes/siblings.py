"""Projections of one tensor, such as attention's query, key and value, computed as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from gir import sizes
from gir.errors import Decline, known, require
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops.convolution import BiasAdd
from gir.ops.elementwise import Add
from gir.ops.indexing import Concat, with_size
from gir.ops.linalg import Einsum, Product
from gir.ops.sources import Constant
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.manager.triggers import run_default_rules
from gir.passes.rules.shapes.reshapes import waits_only_for
from gir.passes.rules.shapes.transposes import replace_by_split, split_after_reshaping
from gir.rewrite.edit import Edit

_FEWEST = 3  # Two products would become a product and a Split.
_MIN_DEPTH = 128  # Terms of each sum. With fewer, the Split's copying shows beside the arithmetic.
_MAX_BYTES = 16 << 20  # The joined weights pass through memory, and larger products gain nothing.
_MAX_APART = 32  # Nodes below each part, among which they must meet.


class Projection(NamedTuple):
    """A product with constant weights. Its axes count from the end, so that they fit an addend too."""

    node: Node
    weights_axis: int
    axis: int  # Of the result: one that only the weights give it.


@graph_pass()
def join_products(context: Context) -> None:
    """Compute three or more products of one tensor with constant weights as one, and split the result.

    It comes after the rules, which fold other operators into each product more easily while they are apart.
    """
    changed: set[Node] = set()
    for graph in list(context.model.graphs()):
        for family in _families(graph):
            with context.attempt(Edit(graph, family[0].node, "join_products", context.options)) as b:
                b.is_proven = True
                _join(b, family)
            changed.update(b.added, b.affected, b.relieved)
    if changed and context.runs("simplify"):
        _simplify_around(context, changed)


def _simplify_around(context: Context, changed: set[Node]) -> None:
    """A new constant may have an old twin, and a nested graph is reached through its owner."""
    types = {node.output.type for node in changed if isinstance(node.op, Constant)}
    for node in context.model.nodes():
        if node.op.bodies or node.subgraphs or (isinstance(node.op, Constant) and node.output.type in types):
            changed.add(node)
    run_default_rules(context, changed)


def _families(graph: Graph) -> Iterator[list[Projection]]:
    by_operand: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Product | Einsum):
            by_operand[node.operands[0]].append(node)
    alike: defaultdict[Hashable, list[Projection]] = defaultdict(list)
    for x, nodes in by_operand.items():
        for node in nodes if len(nodes) >= _FEWEST else ():
            with suppress(Decline):
                found = _projection(node)
                shapes = [_other_sizes(c, found.axis, node.output) for c in node.operands[2:] if c]
                weights = with_size(node.operands[1].dims, found.weights_axis)
                alike[x, node.op.key(), node.device, weights, *shapes].append(found)
    return (family for family in alike.values() if len(family) >= _FEWEST)


def _projection(node: Node) -> Projection:
    require(len(node.operands) == 2 or isinstance(node.op, Product), "it has not two factors")
    x, w = node.operands[:2]
    require(_can_merge(node, x) and x.dtype.is_float, "it is ordered, named or placed")
    require(w.tensor is not None and len(w.uses) == 1, "its weights are not constants of its own")
    own = [lane for lane in node.op.lanes(*node.operands) if lane.operands[0] is None]
    weights_axis = known(own[0].operands[1] if own else None, "an axis that only the weights have")
    width = sizes.product(node.output.dims[lane.results[0]] for lane in own)
    require(isinstance(width, int) and w.tensor.size >= _MIN_DEPTH * width > 0, "its sums are short")
    return Projection(node, weights_axis - w.rank, own[0].results[0] - node.output.rank)


def _can_merge(node: Node, x: Value) -> bool:
    return waits_only_for(node, x) and not (node.pinned or node.followers or node.colocation)


def _other_sizes(addend: Value, axis: int, result: Value) -> Hashable:
    """What a constant addend must share with those of the siblings, if it has all of this axis."""
    fits = addend.tensor is not None and -axis <= addend.rank and addend.dims[axis] == result.dims[axis]
    require(fits, "its addend is not a constant as wide as the product")
    return with_size(addend.dims, axis)


def _join(b: Edit, family: Sequence[Projection]) -> None:
    (first, weights_axis, axis), nodes = family[0], [member.node for member in family]
    below = (set(islice(reach([node], Node.successors), _MAX_APART)) for node in nodes)
    require(set.intersection(*below), "a caller may want one of the products alone")
    _, weights, *addends = zip(*(node.operands for node in nodes), strict=False)
    require(sum(w.tensor.nbytes for w in weights) <= _MAX_BYTES, "the weights are large")
    joined = [_joined(b, weights, weights_axis), *(_joined(b, each, axis) for each in addends if any(each))]
    whole, results = b(first.op, first.operands[0], *joined), [node.output for node in nodes]
    with suppress(Decline):
        adders, biases = zip(*(_bias_of(result, b.device) for result in results), strict=True)
        kinds = {(node.op.key(), _other_sizes(c, axis, node.output)) for node, c in zip(adders, biases, strict=True)}
        require(len(kinds) == 1, "the biases are not alike")
        whole, results = b(adders[0].op, whole, _joined(b, biases, axis)), [node.output for node in adders]
    with suppress(Decline):
        if split_after_reshaping(b, whole, whole.rank + axis, results):
            return
    replace_by_split(b, whole, whole.rank + axis, results)


def _joined(b: Edit, constants: Sequence[Value], axis: int) -> Value:
    joined = b(Concat(constants[0].rank + axis), *constants)
    require(joined.tensor is not None, "the joined constants would make the file larger")
    return joined


def _bias_of(product: Value, device: str) -> tuple[Node, Value]:
    """The node that alone reads it, and what that adds."""
    require(product.used_once, "something else reads the product")
    node = product.consumers[0]
    adds = isinstance(node.op, Add) or (isinstance(node.op, BiasAdd) and node.op.channels_last)
    is_beside = node.graph is product.node.graph and node.device == device
    require(adds and is_beside and _can_merge(node, product), "it has no bias")
    require(node.output.shape == product.shape, "the bias broadcasts it")
    return node, node.operands[node.operands[0] is product]
