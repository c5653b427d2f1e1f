"""Where values come from, and the operator that passes one on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type
from gir.ops.base import AnyLayout, Effect, Op

if TYPE_CHECKING:
    from gir.ir.node import Value


class Input(Op):
    """A value that the caller supplies. Its operand, if it has one, is the default."""

    type: Type

    effect = Effect.FRESH
    removable = False

    def infer(self, default: Value | None = None) -> Type:
        return self.type


def has_default(value: Value) -> bool:
    return isinstance(value.op, Input) and bool(value.node.operands)


class Constant(Op):
    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:  # Quicker than the general one, and there are many.
        object.__setattr__(self, "tensor", tensor)

    def infer(self) -> Type:
        return self.tensor.type

    def evaluate(self) -> Array:
        return self.tensor.numpy()


class Identity(AnyLayout):
    keeps_bytes = symbolic = modular = passes_zeros = True

    def infer(self, x: Value) -> Type:
        return x.type

    def evaluate(self, x: Any) -> Any:
        return x


class StopGradient(Identity):
    """An Identity that matters only to training."""
