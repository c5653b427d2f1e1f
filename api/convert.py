"""Converting between frameworks."""

from __future__ import annotations

from typing import Any

from gir import formats
from gir.api.optimize import optimize
from gir.model import DEFAULT_OPSET, Model
from gir.passes.translate import translate


def convert(model: Model, format: str, opset: int = DEFAULT_OPSET, **options: Any) -> Model:
    """A new model for that format, optimized before and after. The other keywords are those of `optimize`."""
    source = model.copy()
    optimize(source, **options)
    target = Model(formats.named(format).dialect, opset)
    suffix = "" if source.dialect.names_values else ":0"
    inputs = {value.name + suffix: value for value in source.graph.inputs}
    outputs = {pin.name if ":" in pin.name else pin.name + suffix: pin.value for pin in source.graph.outputs}
    translate(source, target, inputs, outputs)
    optimize(target)
    return target
