"""gir: a graph compiler for TensorFlow, ONNX and TFLite models. Each name is imported when it is first used."""

import importlib
import os

# In a checkout the other parts lie beside this folder, and Python finds it there before any installed copy.
if not os.path.isdir(os.path.join(__path__[0], "api")):
    __path__.append(os.path.dirname(__path__[0]))

_HOMES = {
    "gir.analysis.hashing": ["node_hash", "structural_hashes"],
    "gir.api.composition.driver": ["compose"],
    "gir.api.conversion.driver": ["convert", "modify"],
    "gir.api.reports.cost": ["CostReport", "cost"],
    "gir.api.reports.diff": ["Diff", "diff"],
    "gir.api.reports.draw": ["draw"],
    "gir.api.reports.explain": ["Explanation", "explain"],
    "gir.api.freeze": ["convert_variables_to_constants", "freeze"],
    "gir.api.compat.grappler": ["optimize_graph"],
    "gir.api.loading": ["load"],
    "gir.api.saving": ["save", "to_bytes", "to_message"],
    "gir.api.compat.metagraph": [
        "add_to_collection",
        "collection_keys",
        "export_meta_graph",
        "get_collection",
        "has_saver",
        "import_meta_graph",
        "meta_graph_transform",
        "set_collection",
    ],
    "gir.api.optimize": ["optimize"],
    "gir.api.partition": ["Partition", "partition"],
    "gir.passes.manager.plugins": ["load_plugins"],
    "gir.api.quantization.driver": ["quantize"],
    "gir.api.quantization.report": ["Quantization"],
    "gir.api.reports.page": ["write_report"],
    "gir.api.run": ["run"],
    "gir.api.subgraphs": ["extract", "splice"],
    "gir.api.reports.summarize": ["Summary", "summarize"],
    "gir.api.compat.transform": ["TransformGraph", "transform"],
    "gir.api.verify.bisection": ["AnswersChanged", "run_verified"],
    "gir.api.verify.comparison": ["verify"],
    "gir.api.verify.report": ["Verification"],
    "gir.targets.devices": ["Profile"],
    "gir.dialects.custom": ["operator"],
    "gir.dialects.tf.format.names": ["TensorName"],
    "gir.rewrite.edit": ["Edit"],
    "gir.errors": ["Decline", "GirError", "Note", "require"],
    "gir.exporters.pictures.attribute_graph": ["attribute_graph"],
    "gir.ir.graph": ["Graph"],
    "gir.importers.tf.checkpoint": ["open_checkpoint"],
    "gir.rewrite.native_patterns": ["Match", "find_matches", "replace_matches"],
    "gir.ir.model": ["Model"],
    "gir.ir.node": ["Node", "Value"],
    "gir.api.text": ["parse"],
    "gir.ir.printing": ["to_text"],
    "gir.nx.from_plain": ["from_networkx"],
    "gir.nx.to_plain": ["to_networkx"],
    "gir.ops.base": ["Op"],
    "gir.options": ["Options"],
    "gir.passes.manager.pipeline": ["Pipeline", "Report", "Step"],
    "gir.passes.manager.context": ["Context"],
    "gir.passes.manager.registry": ["RuleSet", "graph_pass", "rule"],
    "gir.rewrite.patterns": ["const", "wildcard"],
    "gir.rewrite.surgery": ["filter_nodes", "redirect_inputs"],
    "gir.ir.tensor": ["Tensor"],
    "gir.rewrite.rules": ["Rule"],
    "gir.rewrite.trace": ["Trace"],
    "gir.ir.types": ["Type"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}
_SUBMODULES = ("dtypes", "ops", "sizes")

__version__ = "0.1.0"
__all__ = sorted([*_MODULE_OF, *_SUBMODULES])


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"gir.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gir' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
