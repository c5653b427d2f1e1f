"""ONNX Runtime's own attention operators. They are read, and never written."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.runtime_layers import padded_inputs, require_unused
from gir.errors import Decline, require
from gir.ir.node import Value
from gir.ops.attention import Attention, RotaryEmbedding
from gir.ops.attention_layers import CachedAttention, MultiHeadAttention, RotaryLayer, SelfAttention
from gir.ops.linalg import MatMul
from gir.ops.quantized_layers import ScaledIntegerProduct


def _heads(n: Reading, name: str = "num_heads") -> int:
    heads: int = n[name]
    require(heads > 0, f"its {name} is not positive")
    return heads


def _multi_head(n: Reading, mask: Value | None) -> MultiHeadAttention:
    require(not n.get("past_present_share_buffer"), "its cache is a buffer that it writes in place")
    require(not n.get("do_rotary"), "ONNX Runtime does not rotate in it on a CPU")
    require(mask is None or 1 <= mask.rank <= 3, "ONNX Runtime takes no such mask on a CPU")
    n.ignore("rotary_embedding_dim")
    causal = n["unidirectional"] == 1
    return MultiHeadAttention(_heads(n), n.get("scale") or None, causal, n.get("mask_filter_value", -10000.0))


@onnx.views("com.microsoft::Attention")
def _attention(n: Reading) -> View:
    x, weights, bias, mask, past, score_bias = padded_inputs(n, 6)
    op = SelfAttention(MatMul(), _multi_head(n, mask), n.get("qkv_hidden_sizes", ()))
    require(len(op.widths) in (0, 3), "its qkv_hidden_sizes are not three")
    return op, bias, mask, score_bias, past, x, weights


@onnx.views("com.microsoft::QAttention")
def _quantized_attention(n: Reading) -> View:
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = padded_inputs(n, 9)
    op = SelfAttention(ScaledIntegerProduct(), _multi_head(n, mask))
    return op, bias, mask, None, past, x, x_scale, x_zero, weights, w_scale, w_zero


@onnx.views("com.microsoft::MultiHeadAttention")
def _multi_head_attention(n: Reading) -> View:
    q, k, v, _, mask, _, past_keys, past_values = operands = padded_inputs(n, 8)
    require(k and v and q.rank == 3 and k.rank == v.rank, "ONNX Runtime takes no packed queries or keys on a CPU")
    require((past_keys is None) == (past_values is None), "it has only half of a cache")
    require(k.rank == 3 or past_keys is None, "it has both a cache and keys that come split by head")
    require_unused(n, slice(3 if k.rank == 3 else 1, None), "the further results")
    return _multi_head(n, mask), *operands


def _turned(cos: Value | None) -> int:
    """The tables say how many of each head's features are turned."""
    pairs = cos.dims[-1] if cos else None
    if not (isinstance(pairs, int) and pairs):
        raise Decline("the width of its rotary tables is not known")
    return 2 * pairs


@onnx.views("com.microsoft::GroupQueryAttention")
def _group_query_attention(n: Reading) -> View:
    require(not (n.get(12) or n.get(13)), "its cache is quantized")
    operands = padded_inputs(n, 12)
    q, k, v, past_keys, past_values = operands[:5]
    require(q.rank == 3 and bool(k) == bool(v) and bool(past_keys) == bool(past_values), "its inputs do not fit")
    require(k is None or k.dims[1] != 0, "it reads another layer's cache")
    require_unused(n, slice(3, None), "the scores")
    n.ignore("qk_output")
    interleaved, rotates = n.get("rotary_interleaved") == 1, n.get("do_rotary") == 1
    rotation = RotaryEmbedding(interleaved, turned=_turned(n.get(8) and n[7])) if rotates else None
    if n["smooth_softmax"] == 1 and n.get(11) is None:
        operands[11] = n.literal([0], q.dtype)
    attention = Attention(n.get("scale") or None, softcap=max(n.get("softcap", 0.0), 0.0))
    window = n["local_window_size"] if n["local_window_size"] >= 0 else None
    op = CachedAttention(_heads(n), _heads(n, "kv_num_heads"), attention, bool(n["causal"]), window, rotation)
    return op, *operands


@onnx.views("com.microsoft::RotaryEmbedding")
def _rotary_embedding(n: Reading) -> View:
    n.ignore("scale")  # The kernel does not read it.
    require(not n.get("is_packed_batching"), "its batch is packed")
    x, turned, given = n[0], _turned(n[2]), n.get("num_heads")
    require(n.get("rotary_embedding_dim", 0) in (0, turned), "its tables are wider than what it turns")
    heads = given if given or n.get("rotary_embedding_dim") else x.dims[-1] // turned
    require(x.rank == 4 or (x.rank == 3 and isinstance(heads, int) and heads > 0), "its heads cannot be counted")
    return RotaryLayer(RotaryEmbedding(n.get("interleaved") == 1, heads if x.rank == 3 else None, turned)), *n.inputs
