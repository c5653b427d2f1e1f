"""Giving a model what a TensorFlow format needs and the model lacks, just before it is written."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from gir.dialects.tf import state
from gir.dialects.tf.envelope import saved_model_of
from gir.errors import Decline, GirError
from gir.formats import Format
from gir.model import Model
from gir.options import Options
from gir.passes.registry import Context
from gir.passes.tf import for_graph_def, for_loaders


def check_may_replace(model: Model, path: Path) -> None:
    """Refuse to write a SavedModel over the one that it was made from, if it cannot do all that that one can."""
    source = saved_model_of(model)
    if source and source.serving_only and model.path and path.is_dir():
        real = Path(os.path.realpath(path))
        if Path(os.path.realpath(model.path.parent)).is_relative_to(real):
            raise GirError(
                f"the result is only for serving, and would replace {path}, which can also be trained; "
                "choose another output, or use --force"
            )


def package(model: Model, format: Format) -> tuple[Model, list[str]]:
    """The model itself if the format holds it as it is, else a copy that it does; and what the user should know."""
    steps: list[Callable[[Context], None]] = []
    if format.message == "GraphDef":
        steps += [for_graph_def.hold_state] * for_graph_def.has_state_outside(model)
        steps += [for_graph_def.do_without_loader] * (saved_model_of(model) is not None)
    else:
        if format.message == "SavedModel":
            steps += [for_loaders.make_servable] * (not for_loaders.is_servable(model))
            steps += [for_loaders.move_constants] * for_loaders.is_too_large(model)
        steps += [for_loaders.provide_saver] * bool(steps or for_loaders.needs_saver(model))
    context = Context(model.copy() if steps else model, Options(target_format=format.name))
    try:
        for step in steps:
            step(context)
    except Decline as reason:
        raise GirError(f"the model's state cannot be written in a {format.message}: {reason}") from None
    if format.message == "MetaGraphDef":
        for_graph_def.note_assets(context)
        if model.checkpoint is not None and state.variables_of(context.model):
            context.note("the variables' values are in the checkpoint beside the metagraph, which has the same stem")
    return context.model, context.notes
