"""Running a model on TensorFlow, with whatever it takes to start its file."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from gir.api.verify import engines
from gir.api.verify.runtimes import Check, RealRuntime, refusal
from gir.dialects.tf.format import references
from gir.dialects.tf.format.envelope import tags_of
from gir.dialects.tf.ops import state
from gir.dialects.tf.outputs import file_writers
from gir.errors import GirError
from gir.io import formats
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ir.traversal import needed_for
from gir.passes.tf.state import saver
from gir.passes.tf.state.initializers import Initializers


class TensorFlow(RealRuntime):
    name, package = "TensorFlow", "tensorflow"
    engine, profiler = engines.TensorFlowEngine, engines.TensorFlowProfiler
    _file: engines.Loading

    def _prepare(self, model: Model, fed: Collection[Value], fetched: Collection[Value]) -> None:
        writers = file_writers(model.graph)
        if writers and (run := needed_for(fetched, set(fed)).intersection(writers)):
            raise GirError(
                f"running the model would write a file, at {min(node.name for node in run)!r}; "
                "choose what is to run with --signature or --outputs"
            )
        format = formats.named(model.format.removesuffix("_text"))
        if format.message == "GraphDef" and model.checkpoint is not None:
            format = formats.named("saved_model")
        path = self._saved(model, format)
        if format.message == "SavedModel":
            self._file = engines.Loading(str(path), format.message, tags_of(model))
        else:
            checkpoint = None if model.checkpoint is None else str(path.with_suffix(""))
            self._file = engines.Loading(str(path), format.message, (), checkpoint, _set_up(model), _assets(model))

    def checks(self) -> dict[str, Check]:
        load = partial(refusal, self.name, engines.load_as_object, self._file)
        return super().checks() | ({"tf.saved_model.load": load} if self._file.message == "SavedModel" else {})


RUNTIME = TensorFlow


def _set_up(model: Model) -> list[list[str]]:
    """What the user of a graph runs first: the initializers of variables that no checkpoint has, then of tables."""
    if not any(node.op_type in state.STATE for node in model.nodes()):
        return []
    found = Initializers(model := model.copy())
    local = saver.variable_defs(model, ["local_variables"]).keys()
    variables, tables = [], ["init_all_tables"] if model.graph.find_node("init_all_tables") else []
    for node in found.on_load | found.on_request:
        if node.op_type not in state.ASSIGNMENTS:
            tables.append(node.name)
        elif model.checkpoint is None or node in found.on_load or not local.isdisjoint(node.sources()):
            variables.append(node.name)
    return [variables, tables]


def _assets(model: Model) -> dict[str, str]:
    """A metagraph leaves it to its user to say where these files are."""
    if model.path is None or not model.format.startswith("metagraph"):
        return {}
    paths = {node: model.path.parent / "assets" / name for node, name in references.assets(model).items()}
    return {f"{node.name}:0": str(path) for node, path in paths.items() if path.exists()}
