"""Detours on the way from sparse ids to their embeddings."""

from __future__ import annotations

from gir import dtypes
from gir.errors import require
from gir.ir.node import Value
from gir.ops.elementwise import Cast
from gir.ops.indexing import Gather
from gir.ops.selection import Unique
from gir.ops.sparse import SparseReshape
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit

shorten_lookups = RuleSet("shorten_lookups", "Look embeddings up without first reshaping or deduplicating their ids.")


@shorten_lookups.rule(SparseReshape.of("indices", "shape", "wanted"))
def skip_sparse_reshape(b: Edit, indices: Value, shape: Value, wanted: Value) -> list[Value]:
    old, new = shape.exact_entries(), wanted.exact_entries()
    is_same = len(old) == len(new) and all(size in (own, -1) for own, size in zip(old, new, strict=True))
    require(is_same, "the shape may change")
    return [indices, shape]


_DISTINCT_ROWS = Gather.of("table", Unique.of("ids").named("distinct"), axis=0, batch_dims=0)


@shorten_lookups.rule(Gather.of(_DISTINCT_ROWS.named("rows").used_once(), "picks", axis=0, batch_dims=0))
def gather_repeated_ids(b: Edit, table: Value, ids: Value, distinct: Value, rows: Value, picks: Value) -> Value | None:
    """Fetching each row only once pays across a network. In memory it costs a sort, and a second gather."""
    if isinstance(picks.op, Cast) and picks.dtype in (dtypes.int32, dtypes.int64) and picks.node.pure:
        picks = picks.node.operands[0]
    if picks.node is not distinct.node or picks.fed or ids.rank != 1 or not isinstance(distinct.op, Unique):
        return None
    results = distinct.op.results
    require((results[distinct.index], results[picks.index]) == ("values", "inverse"), "it does not undo the Unique")
    return b(rows.op, table, ids)
