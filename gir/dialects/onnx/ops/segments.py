"""Combining updates in an order that does not depend on threads."""

from gir.dialects.onnx.dialect import onnx
from gir.ir.node import Node, Value
from gir.ops import vectors
from gir.ops.elementwise import Add, Mul
from gir.ops.indexing import Unstack
from gir.ops.scatter import ScatterElements
from gir.ops.shapes import Expand
from gir.rewrite.builder import Builder


@onnx.works_around("racing_scatter")
def _scatter_by_element(b: Builder, node: Node) -> Value:
    """ScatterElements shares its work by column, so each place belongs to one thread."""
    x, indices, updates = node.operands
    depth, rows = indices.dims[-1], x
    assert isinstance(depth, int)
    if (depth, indices.rank) != (1, 2):
        indices = vectors.from_front(b, indices, vectors.sizes_of(b, x, range(depth)))
        place, *others = b.results(Unstack(-1, depth), indices)
        for axis, position in enumerate(others, 1):
            place = b(Add, b(Mul, place, vectors.size_of(b, x, axis)), position)
        inner = vectors.sizes_of(b, x, range(depth, x.rank))
        rows = vectors.reshape(b, x, vectors.count(b, x, range(depth)), inner)
        updates = vectors.reshape(b, updates, vectors.count(b, place, range(place.rank)), inner)
        indices = place
    indices = vectors.reshape(b, indices, -1, [1] * (x.rank - depth))
    if x.rank > depth:
        indices = b(Expand(exact=True), indices, vectors.shape_of(b, updates))
    result = b(ScatterElements(0, node.attrs["reduction"]), rows, indices, updates)
    return result if rows is x else vectors.reshape(b, result, vectors.shape_of(b, x))
