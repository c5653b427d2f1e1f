"""Random draws."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import Decline, require
from gir.ir.node import Value
from gir.ops.elementwise import Add, Mul
from gir.ops.random import Multinomial, Random
from gir.rewrite.builder import Builder

_OP_TYPES = {
    "uniform": "RandomUniform",
    "normal": "RandomStandardNormal",
    "truncated normal": "TruncatedNormal",
    "uniform integer": "RandomUniformInt",
}
_DISTRIBUTIONS = {op_type: distribution for distribution, op_type in _OP_TYPES.items()}


@tf.views(*_DISTRIBUTIONS)
def _random(n: Reading) -> View:
    seeds = n["seed"], n["seed2"]
    return Random(_DISTRIBUTIONS[n.node.op_type], n.get("dtype") or n["Tout"], any(seeds)), *n.inputs


@tf.emits(Random)
def _emit_random(b: Builder, op: Random, shape: Value, *parameters: Value) -> Value:
    require(not op.seeded, "another runtime would draw other numbers from its seed")
    require(op.distribution in _OP_TYPES and not parameters, f"gir cannot draw from the {op.distribution} distribution")
    require(b.lowering or (op.offset, op.scale) == (0, 1), "TensorFlow has only the standard distribution")
    draws = b.native(_OP_TYPES[op.distribution], shape, dtype=op.dtype)
    draws = draws if op.scale == 1 else b(Mul, draws, op.scale)
    return draws if op.offset == 0 else b(Add, draws, op.offset)


@tf.views("Multinomial")
def _multinomial(n: Reading) -> View:
    seeds = n["seed"], n["seed2"]
    return Multinomial(n["output_dtype"], any(seeds)), n[0], n[1]


@tf.views("StatelessMultinomial")
def _stateless_multinomial(n: Reading) -> View:
    raise Decline("another runtime would draw other numbers from its seed; tf.random.categorical with no seed converts")


@tf.emits(Multinomial)
def _emit_multinomial(b: Builder, op: Multinomial, logits: Value, count: Value) -> Value:
    require(not op.seeded, "another runtime would draw other numbers from its seed")
    return b.native("Multinomial", logits, count, output_dtype=op.dtype)
