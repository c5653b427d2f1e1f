"""gir: a graph compiler for TensorFlow and ONNX models. Each name is imported when it is first used."""

import importlib

TYPE_CHECKING = False  # Importing `typing` for this would slow down `gir --help`.

_HOMES = {
    "gir.api.convert": "convert",
    "gir.api.draw": "draw",
    "gir.api.explain": "explain",
    "gir.api.report_page": "write_report",
    "gir.api.verify": "verify",
    "gir.exporters.attribute_graph": "attribute_graph",
    "gir.api.io": "load save to_bytes to_message",
    "gir.api.optimize": "optimize Report",
    "gir.api.plugins": "load_plugins",
    "gir.api.run": "run",
    "gir.dialects.custom": "operator",
    "gir.edit": "Edit",
    "gir.errors": "Decline GirError require",
    "gir.graph": "Graph",
    "gir.model": "Model",
    "gir.node": "Node Value",
    "gir.options": "Options",
    "gir.passes.pipeline": "Step",
    "gir.passes.registry": "Context RuleSet graph_pass rule",
    "gir.patterns": "const wildcard",
    "gir.tensor": "Tensor",
    "gir.trace": "Trace",
    "gir.types": "Type",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

__version__ = "0.1.0"
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gir' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
