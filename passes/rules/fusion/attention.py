"""Where attention may be. What reads it is imported only for a target that has an operator for it."""

from __future__ import annotations

from gir.errors import Final, require
from gir.ir.node import Node, Value
from gir.ops.attention import HEADS_FIRST, Attention
from gir.ops.elementwise import Add, Cast, Mul, Sub, Where
from gir.ops.linalg import Einsum, MatMul
from gir.ops.movement import Movement
from gir.ops.normalization import Softmax
from gir.ops.shapes import Reshaping, Transpose
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.operands import any_of, uniform_value
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Pattern

rules = RuleSet(
    "fuse_attention", "Turn spelled-out attention and rotary embeddings into one node each, from opset 23 on."
)


def _require_fused_operators(b: Edit) -> None:
    target = b.target
    if not (first := target.kernels.attends_from_opset) or target.dialect != b.dialect.name:
        raise Final("this format has no operator for it")
    if target.opset < first:
        raise Final(f"it takes --opset {first} or later")


def _follows_softmax(x: Value) -> bool:
    """A quick look at whether these may be attention's weights."""
    for _ in range(6):
        op, operands = x.op, x.node.operands
        if isinstance(op, Softmax) or not isinstance(op, Transpose | Reshaping | Cast | Where | Mul):
            break
        is_product = isinstance(op, Mul) and isinstance(operands[1].op, Softmax)
        is_choice = isinstance(op, Where)
        x = operands[1 + (uniform_value(operands[1]) is not None)] if is_choice else operands[is_product]
    return isinstance(x.op, Softmax)


_WEIGHTS = any_of((Softmax, Where, Cast, Mul, Reshaping, Transpose), ...).where(_follows_softmax).named("weights")


@rules.rule(any_of((MatMul, Einsum), _WEIGHTS, "_") | any_of((MatMul, Einsum), "_", _WEIGHTS))
def fuse_attention(b: Edit, node: Node, weights: Value) -> Value:
    """The product of queries and keys, whatever scales, caps or masks it, a softmax, and the product with values."""
    _require_fused_operators(b)
    from gir.passes.rules.fusion.attention_products import fused

    return fused(b, node, weights)


def _heads_split(name: str) -> Pattern:
    return Transpose.of(Reshaping.of(name, ...), perm=HEADS_FIRST.perm)


_BY_HEAD = Attention.of(*map(_heads_split, "qkv"), "mask").named("attended").used_once()


@rules.rule(Reshaping.of(Transpose.of(_BY_HEAD, perm=HEADS_FIRST.perm).used_once(), ...).named("joined"))
def split_heads_in_attention(
    b: Edit, joined: Value, attended: Value, q: Value, k: Value, v: Value, mask: Value | None
) -> Value:
    by_head = attended.node.operands[:3]
    for whole, split in zip((q, k, v, joined), (*by_head, attended), strict=True):
        batch, heads, length, size = split.dims
        require(isinstance(heads, int) and whole.dims == (batch, length, heads * size), "it does not split off heads")
    return b(attended.op.replace(query_heads=by_head[0].dims[1], key_heads=by_head[1].dims[1]), q, k, v, mask)


def _mixes_columns(node: Node) -> bool:
    """A quick look: some factor must have been cut out or put together."""
    factors = (x for term in node.operands for x in term.node.operands)
    return node.output.dtype.is_float and any(isinstance(x.op, Movement) for x in factors)


@rules.rule(any_of((Add, Sub), Mul.of(...), Mul.of(...)))
def fuse_rotary_embedding(b: Edit, node: Node) -> bool | None:
    """Pairs of features that are turned, be they halves or neighbours, and all of each head's or the first few."""
    if not _mixes_columns(node):
        return None
    _require_fused_operators(b)
    from gir.passes.rules.fusion import attention_rotary

    attention_rotary.fuse(b, node)
    return True
