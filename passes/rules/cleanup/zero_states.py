"""First states of recurrent layers that only spell out the default."""

from __future__ import annotations

import math

from gir.ir.node import Node, Value
from gir.ops.indexing import Gather, Slice, Split, Unstack
from gir.ops.recurrent import Recurrent
from gir.ops.shapes import Expand, Reshaping, Tile, Transpose
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.operands import uniform_value
from gir.rewrite.edit import Edit

remove_zero_states = RuleSet("remove_zero_states", "Leave out a recurrent layer's first state where it is all zeros.")

_FIRST_STATE = 5  # Its place among the operands.
_MAX_DISTANCE = 4


@remove_zero_states.rule(Recurrent.of(...))
def drop_zero_state(b: Edit, node: Node, op: Recurrent) -> bool | None:
    """Exporters compute those zeros from the batch size, in half a dozen nodes."""
    inputs = list(node.inputs)
    states = enumerate(inputs[_FIRST_STATE : _FIRST_STATE + op.states], _FIRST_STATE)
    zeros = [position for position, state in states if state and _is_zeros(state)]
    if not zeros or node.gated or node.operands != tuple(inputs):
        return None
    for position in zeros:
        inputs[position] = None
    while inputs[-1] is None:
        inputs.pop()
    b.change(node, inputs=inputs)
    return True


def _is_zeros(x: Value) -> bool:
    for _ in range(_MAX_DISTANCE):
        if (number := uniform_value(x)) is not None:
            return bool(number == 0 and math.copysign(1, number) > 0)
        if not (
            x.node.pure and isinstance(x.op, Slice | Split | Unstack | Gather | Reshaping | Transpose | Tile | Expand)
        ):
            break
        x = x.node.operands[0]
    return False
