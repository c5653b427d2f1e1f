"""One Attention node, in place of the two products and all that lies between them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from gir import dtypes, sizes
from gir.analysis.head_layout import BATCH, BY_HEAD, BY_TOKEN, HEADS, SEQUENCE, SIZE, Origin, cut_into_heads, origin_of
from gir.analysis.size_facts import ONE, Extent, SizeFacts, by_name
from gir.errors import require
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops import shapes
from gir.ops.attention import Attention
from gir.ops.elementwise import as_dtype
from gir.ops.indexing import Concat
from gir.ops.shapes import Transpose
from gir.passes.rules.fusion.attention_frame import Frame
from gir.passes.rules.fusion.attention_masks import Scoring, accepts_kernel_limits
from gir.passes.rules.fusion.attention_scores import Scores, read_scores
from gir.rewrite.edit import Edit

_MAX_DEPENDENTS = 96


def fused(b: Edit, node: Node, weights: Value) -> Value:
    """What the node gives, which multiplies these weights with values."""
    require(weights.dtype in (dtypes.float16, dtypes.float32), f"it computes in {weights.dtype}")
    facts = SizeFacts(node)
    scores = read_scores(node, weights, facts)
    if not accepts_kernel_limits(b):
        is_plain = all(x.type.static_shape and x.dtype is dtypes.float32 and x.rank == 4 for x in scores.inner)
        require(is_plain, "the kernel refuses empty tensors, and broadcasts less; --opset or --fast-math accepts that")
    frame = Frame(b, facts, scores)
    scoring = Scoring(b, scores.steps, frame.place_term)
    mask = scoring.mask()
    q, k, v = (frame.place(placed) for placed in (scores.q, scores.k, scores.v))
    for scaling, factor in scoring.factors:
        q = b(scaling, as_dtype(b, q, dtypes.float32), factor)
    _check_sizes(facts, q, k, v, mask)

    origins = _origins(facts, *(frame.spread(x, (None, frame.heads)) for x in (q, k, v)))
    scale = scoring.scale * origins[0].scale * origins[1].scale
    require(1e-30 < scale < 1e30 and scoring.cap < 1e30, "its scale is out of range")
    presents = _caches(b, facts, frame, scores, origins, mask)
    pasts = [present.node.operands[0] for present in presents]
    origins[1 : 1 + len(presents)] = [origin_of(present.node.operands[1], facts) for present in presents]
    sources = [origin.source for origin in origins]
    _release_sizes(b, facts, scores, presents, sources[:2] + pasts[:1])
    frame.holders = [*sources, *pasts, *filter(None, [mask])]

    # The kernel broadcasts only a mask's batch and heads, and from opset 25 on it does not check every length.
    keys = presents[0].dims[SEQUENCE] if presents else sizes.broadcast(k.dims[SEQUENCE], v.dims[SEQUENCE])
    mask = mask and frame.spread(mask, (q.dims[SEQUENCE], keys), at_end=True)
    is_joined, operands = _is_better_joined(origins, scores), []
    for origin, length in zip(origins, (None, *[None if presents else keys] * 2), strict=True):
        batch = None if _is_kept_cache(b, origin, origins[0], facts(frame.batch)) else frame.batch
        x, wanted = (origin.joined(b), (batch, length)) if is_joined else (origin.by_head(b), (batch, None, length))
        operands.append(as_dtype(b, frame.spread(x, wanted), dtypes.float32))

    heads = [origin.extents[HEADS].number if is_joined else None for origin in origins]
    hides_lowest = b.dialect.kernels.attention_hides_lowest
    op = Attention(scale, heads[0], heads[1], softcap=scoring.cap, hides_lowest=hides_lowest)
    y, *cached = b.results(op, *operands, mask, *pasts)
    for old, new in zip(presents, cached, strict=False):
        b.replace(old, new)
    y = as_dtype(b, y, node.output.dtype)
    if is_joined:
        y = cut_into_heads(b, y, origins[0].extents[HEADS], origins[2].extents[SIZE])
    return frame.restore(y, scores.result)


def _check_sizes(facts: SizeFacts, q: Value, k: Value, v: Value, mask: Value | None) -> None:
    require(0 not in q.dims + k.dims + v.dims, "the kernel refuses empty tensors")
    rows, columns = (1, 1, *(mask.dims if mask else ()))[-2:]
    masked = (q.dims[SEQUENCE], rows), (k.dims[SEQUENCE], columns)
    require(not any(facts(n) == ONE != facts(m) for n, m in masked), "its mask broadcasts the scores")
    summed = (q.dims[SIZE], k.dims[SIZE]), (k.dims[SEQUENCE], v.dims[SEQUENCE])
    require(all((facts(n) == ONE) == (facts(m) == ONE) for n, m in summed), "a product broadcasts what it sums over")


def _origins(facts: SizeFacts, q: Value, k: Value, v: Value) -> list[Origin]:
    """The kernel shares each head of the keys and values among several queries, if it is alike for the two."""
    for repeated in (True, False):
        keys = origin_of(k, facts, scaled=True, repeated=repeated, widened=True)
        values = origin_of(v, facts, repeated=repeated, widened=True)
        if keys.extents[HEADS] == values.extents[HEADS]:
            break
    return [origin_of(q, facts, scaled=True, widened=True), keys, values]


def _is_kept_cache(b: Edit, origin: Origin, q: Origin, batch: Extent) -> bool:
    """Whether it is an input that the file declares for the queries' batch, as cross attention's cache is.

    Copying that at each step, in case one entry serves the whole batch, would cost more than attending to it. The
    kernel refuses such an input.
    """
    is_cache = origin.source in b.graph.inputs and origin.order == BY_HEAD and q.extents[BATCH] == batch
    return is_cache and by_name(origin.source.dims[BATCH]) == by_name(q.source.dims[q.order.index(BATCH)])


def _is_better_joined(origins: Sequence[Origin], scores: Scores) -> bool:
    """Whether [batch, sequence, heads * size] takes fewer transposes."""
    if not all(origin.can_join for origin in origins):
        return False
    votes = sum(origin.lies_as(BY_TOKEN) - origin.lies_as(BY_HEAD) for origin in origins)
    result, axes = scores.result.value, scores.result.axes
    if result.used_once and isinstance(reader := result.consumers[0].op, Transpose):
        axes = tuple(axis and reader.perm.index(axis) for axis in axes)
    votes += (axes == BY_TOKEN) - (axes == BY_HEAD)
    return votes > 0 or (votes == 0 and any(origin.source.rank == 3 for origin in origins))


def _caches(
    b: Edit, facts: SizeFacts, frame: Frame, scores: Scores, origins: Sequence[Origin], mask: Value | None
) -> list[Value]:
    """The keys and the values, if each is a past with an entry added for each query, which the kernel can do itself."""
    q, presents = origins[0], [origin.source for origin in origins[1:]]
    for origin, present in zip(origins[1:], presents, strict=True):
        node = present.node
        is_ours = node.alive and node.graph is b.graph and node.pure and not node.gated
        if not (
            is_ours and isinstance(node.op, Concat) and len(node.operands) == 2 and present.dtype is dtypes.float32
        ):
            return []
        is_appended = origin.order == BY_HEAD and node.op.axis % 4 == SEQUENCE
        fits = is_appended and facts(node.operands[1].dims[SEQUENCE]) == q.extents[SEQUENCE]
        if not fits or origin.extents[BATCH] != facts(frame.batch):
            return []

    # They become results of the kernel, so none of its operands may be computed from them.
    dependents = {node for present in presents for node in _dependents(present, scores)}
    operands = [q.source, *filter(None, [mask]), *(x for present in presents for x in present.node.operands)]
    read = reach((x.node for x in operands), lambda node: [] if node.alive else node.sources())
    is_free = len(dependents) < _MAX_DEPENDENTS and dependents.isdisjoint(read)
    return presents if is_free and presents[0] is not presents[1] else []


def _dependents(present: Value, scores: Scores) -> list[Node]:
    """What is computed from its elements, up to the attention's result."""

    def readers(node: Node) -> list[Node]:
        return [
            n for n in node.successors() if n is not scores.result.value.node and not isinstance(n.op, shapes.Shape)
        ]

    return list(islice(reach([present.node], readers), _MAX_DEPENDENTS))


def _release_sizes(
    b: Edit, facts: SizeFacts, scores: Scores, presents: Sequence[Value], above: Sequence[Value]
) -> None:
    """Have whatever reads the sizes of the scores, or of the lengthened caches, get them from further up."""
    holders = {
        x: present.node.operands for present in presents for n in _dependents(present, scores) for x in n.outputs
    }
    for x, holding in (holders | dict.fromkeys(scores.inner, tuple(above))).items():
        for reader in (node for node in x.consumers if isinstance(node.op, shapes.Shape)):
            require(reader.graph is b.graph and reader.pure, "a nested graph reads the sizes of its scores")
            old = reader.output
            b.replace(old, as_dtype(b, facts.vector(b, old.entries(), holding), old.dtype))
