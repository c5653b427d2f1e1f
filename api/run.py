"""Running a model with gir's own interpreter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gir import dtypes
from gir.api.conversion.interface import interface_of, with_one_signature
from gir.api.optimize import Job
from gir.errors import GirError
from gir.evaluate import interpreter
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ir.tensor import Tensor
from gir.ir.types import Kind
from gir.passes.manager.pipeline import Pipeline


def run(model: Model, feeds: Mapping[str, Any], outputs: Sequence[str] = (), **keywords: Any) -> dict[str, Any]:
    """Compute the model's outputs, or the named tensors, on numpy. Feeds are by tensor name or signature key."""
    model = model.copy()
    job = Job.of(**keywords, outputs=outputs)
    options, outputs = with_one_signature(job.options, model), job.options.outputs
    keys = {key for signature in model.signatures.values() for key in signature.inputs}
    cuts = [name for name in feeds if name not in keys] if not model.dialect.names_values else []
    declared = {value.name for value in model.graph.inputs} | keys
    preparation = Pipeline("remove_saver extract inline(every_call=true) freeze")
    job.asking(options._replace(inputs=cuts)).run(model, preparation)
    inputs, fetched = interface_of(model, cuts, outputs)
    # An input that these outputs do not need has gone.
    needed = [name for name in feeds if name not in declared or name in inputs or model.graph.find_value(name)]
    fed = {inputs.get(name) or model.graph.value(name): feeds[name] for name in needed}
    fetched = {name: model.graph.value(name) for name in outputs} or fetched
    results = interpreter.run(
        model.graph, {value: checked_feed(value, fed[value]) for value in fed}, [*fetched.values()]
    )
    return dict(zip(fetched, results, strict=True))


def checked_feed(value: Value, data: Any) -> Any:
    """The data as the input takes it, or a refusal."""
    if value.type.kind is not Kind.TENSOR or value.dtype is dtypes.unknown:
        return data
    try:
        given = np.asarray(data)
    except ValueError:
        raise GirError(f"the input {value.name!r} is a {value.type}, but was given rows of unequal lengths") from None
    if value.dtype is dtypes.string and not all(isinstance(item, str | bytes) for item in given.flat):
        raise GirError(f"the input {value.name!r} is a {value.type}, but was given {given.dtype}")
    if value.dtype is not dtypes.string and not np.can_cast(given.dtype, value.dtype.numpy, "same_kind"):
        raise GirError(f"the input {value.name!r} is a {value.type}, but was given {given.dtype}")
    tensor = Tensor.of(given, value.dtype)
    if value.dtype.is_integer and not np.array_equal(tensor.numpy(), given):
        raise GirError(f"the input {value.name!r} is a {value.type}, and the numbers given do not fit that")
    if value.type.contradicts(tensor.type):
        raise GirError(f"the input {value.name!r} is a {value.type}, but was given a {tensor.type}")
    return tensor.numpy()
