"""Operators that work on each element by itself, broadcasting their operands."""

# ruff: noqa: F403
from gir.ops.elementwise.activations import *
from gir.ops.elementwise.arithmetic import *
from gir.ops.elementwise.base import *
from gir.ops.elementwise.functions import *
from gir.ops.elementwise.logic import *
