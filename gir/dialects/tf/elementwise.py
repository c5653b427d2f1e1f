"""Elementwise operators."""

from gir.dialects.tf.dialect import tf
from gir.ops import elementwise as ops

tf.maps(ops.Add, "AddV2", "Add")
tf.maps(ops.Sub, "Sub")
tf.maps(ops.Mul, "Mul")
tf.maps(ops.Tanh, "Tanh")
tf.maps(ops.Cast, "Cast", dtype="DstT")
