"""Spelling an ONNX operator out as the function that its schema defines it by."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gir.dialects.onnx.dialect import onnx as dialect
from gir.dialects.onnx.format import codec
from gir.importers.onnx.model import read_function
from gir.ir import checker
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.tensor import Tensor
from gir.passes.manager.pipeline import Pipeline
from gir.passes.onnx.opset import lacking_in

_DOMAIN = "gir.expanded"
MAX_EXPANSIONS = 4  # A schema's body may use operators that have bodies themselves.


def spell_out_for(model: Model, opset: int) -> None:
    """Put their bodies in place of the operators that an older opset lacks and gir does not model."""
    for _ in range(MAX_EXPANSIONS):
        if not call_schema_bodies(model, lacking_in(model, opset)):
            break
        Pipeline("inline").use_up(model)


def call_schema_bodies(model: Model, nodes: Iterable[Node]) -> bool:
    """Make each node that has such a body call it as a local function. Returns whether any did."""
    found = False
    for node in nodes:
        # No body can promise the runtime's own random numbers, or its deviations.
        is_plain = model.dialect is dialect and node.pure and not checker.invalidity(node)
        schema = dialect.schema_of(node) if is_plain and not dialect.kernels.limits_on(node) else None
        if schema is not None and schema.has_body and (body := _body(node)) is not None:
            del body.output[len(node.outputs) :]  # A body defines only the optional results that the node has.
            if not set(body.output) <= {name for inner in body.node for name in inner.output}:
                continue
            body.domain, body.name = _DOMAIN, f"{node.op_type}_{len(model.functions)}"
            read_function(model, body.SerializeToString())
            node.graph.set_attrs(node, {**schema.defaults, **node.attrs})
            node.graph.set_op_type(node, body.name, _DOMAIN)
            found = True
    return found


def _body(node: Node) -> Any:
    import onnx

    opset = min(node.graph.model.opsets[node.domain], onnx.defs.onnx_opset_version())
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if versions := [version for version in schema.function_opset_versions if version <= opset]:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if not versions or node.subgraphs or any(isinstance(value, Tensor) for value in node.attrs.values()):
        return None
    call = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[value.name if value else "" for value in node.inputs],
        output=[value.label or "" for value in node.outputs],
    )
    for name, value in node.attrs.items():
        call.attribute.add().ParseFromString(codec.encode_attr(name, value, None))
    types = [codec.encode_type(value.type).SerializeToString() if value else b"" for value in node.inputs]
    encoded = schema.get_context_dependent_function_with_opset_version(max(versions), call.SerializeToString(), types)
    return onnx.FunctionProto.FromString(encoded)
