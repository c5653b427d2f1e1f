"""ONNX Runtime's own attention operators. They are read, and never written."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.runtime_layers import padded_inputs, require_unused
from gir.errors import require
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


@onnx.views("com.microsoft::GroupQueryAttention")
def _group_query_attention(n: Reading) -> View:
    *operands, cos, sin, positions, bias, sinks, key_scale, value_scale, q_norm, k_norm = padded_inputs(n, 16)
    q, k, v, past_keys, past_values = operands[:5]
    require(key_scale is None and value_scale is None, "its cache is quantized")
    require(q.rank == 3 and bool(k) == bool(v) and bool(past_keys) == bool(past_values), "its inputs do not fit")
    require(k is None or k.dims[1] != 0, "it reads another layer's cache")
    require(bool(q_norm) == bool(k_norm), "it normalizes only one of queries and keys")
    require_unused(n, slice(3, None), "the scores")
    n.ignore("qk_output")
    if n.get("do_rotary") == 1:
        require(cos and sin and isinstance(cos.dims[-1], int), "the width of its rotary tables is not known")
    else:
        cos = sin = positions = None
    if n["smooth_softmax"] == 1 and sinks is None:
        sinks = n.literal([0], q.dtype)
    attention = Attention(n.get("scale") or None, softcap=max(n.get("softcap", 0.0), 0.0))
    window = n["local_window_size"] if n["local_window_size"] >= 0 else None
    epsilons = n.get("q_norm_epsilon", n["qk_norm_epsilon"]), n.get("k_norm_epsilon", n["qk_norm_epsilon"])
    heads, interleaved = (_heads(n), _heads(n, "kv_num_heads")), n.get("rotary_interleaved") == 1
    op = CachedAttention(*heads, attention, bool(n["causal"]), window, interleaved, epsilons)
    return op, *operands, cos, sin, positions, bias, sinks, q_norm, k_norm


@onnx.views("com.microsoft::RotaryEmbedding")
def _rotary_embedding(n: Reading) -> View:
    n.ignore("scale")  # The kernel does not read it.
    require(not n.get("is_packed_batching"), "its batch is packed")
    x, pairs, turned = n[0], n[2].dims[-1], n.get("rotary_embedding_dim")
    require(x.rank in (3, 4) and isinstance(pairs, int) and pairs, "the width of its tables is not known")
    require(not turned or turned == 2 * pairs, "its tables are wider than what it turns")
    given = n.get("num_heads")
    heads = given if turned else x.dims[-1] // (2 * pairs)
    require(x.rank == 4 or (isinstance(heads, int) and heads > 0), "the number of its heads is not known")
    return RotaryLayer(RotaryEmbedding(n.get("interleaved") == 1, heads if x.rank == 3 else None)), *n.inputs
