"""Regenerate the formats' message layouts and operator signatures from the installed frameworks.

Needs tensorflow, onnx and onnxruntime. Each signature table has one operator a line, `name<TAB>json`, so that gir
decodes only the operators that a model uses.
"""

import importlib
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2

DIALECTS = Path(__file__).parent.parent / "gir" / "dialects"
TF_MODULES = [
    "core.protobuf.saved_model_pb2",
    "core.protobuf.config_pb2",
    "core.protobuf.control_flow_pb2",
    "core.protobuf.queue_runner_pb2",
    "core.protobuf.tensor_bundle_pb2",
    "core.protobuf.trackable_object_graph_pb2",
    "core.util.saved_tensor_slice_pb2",
    "python.training.checkpoint_state_pb2",
]
Field = descriptor_pb2.FieldDescriptorProto
_SPELLED_ALIKE = ["domain", "name", "since_version", "deprecated", "type_constraints"]
_SPELLED_ALIKE += ["min_input", "max_input", "min_output", "max_output"]


def shallow_node(fields: dict[int, str]) -> descriptor_pb2.FileDescriptorProto:
    """A node message whose attributes stay bytes, so that equal ones are decoded once."""
    file = descriptor_pb2.FileDescriptorProto(name="gir/shallow.proto", package="gir", syntax="proto3")
    message = file.message_type.add(name="ShallowNode")
    for number, name in fields.items():
        message.field.add(
            name=name,
            number=number,
            type=Field.TYPE_BYTES if name == "attributes" else Field.TYPE_STRING,
            label=Field.LABEL_REPEATED if name.endswith("s") else Field.LABEL_OPTIONAL,
        )
    return file


def write_messages(path: Path, roots: Iterable[Any], node_fields: dict[int, str]) -> None:
    files: dict[str, descriptor_pb2.FileDescriptorProto] = {}

    def add(file: Any) -> None:
        if file.name not in files:
            for dependency in file.dependencies:
                add(dependency)
            files[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
            files[file.name].ClearField("options")

    for root in roots:
        add(root)
    path.write_bytes(
        descriptor_pb2.FileDescriptorSet(file=[*files.values(), shallow_node(node_fields)]).SerializeToString()
    )


def write_table(path: Path, table: dict[str, Any]) -> None:
    path.write_text("".join(f"{name}\t{json.dumps(table[name], separators=(',', ':'))}\n" for name in sorted(table)))


def tf_signatures() -> dict[str, Any]:
    from tensorflow.core.framework import op_def_pb2
    from tensorflow.python.client import pywrap_tf_session as c_api
    from tensorflow.python.framework import kernels, op_def_registry

    cpu_kernels = defaultdict(list)
    every_kernel = kernels.get_all_registered_kernels().kernel
    for kernel in every_kernel:
        types = {c.name: list(c.allowed_values.list.type) for c in kernel.constraint}
        if kernel.device_type == "CPU" and not kernel.label and types not in cpu_kernels[kernel.op]:
            cpu_kernels[kernel.op].append(types)

    def port(arg: Any) -> list[Any]:
        return [arg.name, arg.type or arg.type_attr or arg.type_list_attr, arg.number_attr, int(arg.is_ref)]

    def attribute(attr: Any) -> list[Any]:
        default = attr.default_value.SerializeToString().hex() if attr.HasField("default_value") else None
        return [attr.type, default, list(attr.allowed_values.list.type)]

    public = op_def_pb2.OpList.FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList())).op
    names = {op.name for op in public} | {kernel.op for kernel in every_kernel}
    return {
        op.name: {
            "inputs": [port(arg) for arg in op.input_arg],
            "outputs": [port(arg) for arg in op.output_arg],
            "attrs": {attr.name: attribute(attr) for attr in op.attr},
            "stateful": op.is_stateful,
            "removed_in": op.deprecation.version,
            "kernels": sorted(cpu_kernels[op.name], key=str),
        }
        for op in map(op_def_registry.get, names)
        if op is not None and not op.name.startswith("_Mkl")
    }


def runtimes_own_schemas() -> list[Any]:
    """Those that ONNX Runtime adds to the standard and gir reads, in the form of the standard's.

    The others stay unknown, since a schema does not say whether its operator draws, or talks to other machines.
    """
    import onnx
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    from gir import dialects

    def port(own: Any) -> Any:
        return SimpleNamespace(type_str=own.typeStr, option=own.option, is_homogeneous=own.isHomogeneous)

    def attribute(own: Any) -> Any:
        default = onnx.AttributeProto.FromString(own._default_value)
        return SimpleNamespace(type=own.type, required=own.required, default_value=default)

    read = dialects.named("onnx").viewers
    return [
        SimpleNamespace(
            **{name: getattr(own, name) for name in _SPELLED_ALIKE},
            inputs=list(map(port, own.inputs)),
            outputs=list(map(port, own.outputs)),
            attributes={name: attribute(attr) for name, attr in own.attributes.items()},
            has_function=False,
            has_context_dependent_function=False,
        )
        for own in runtime.get_all_operator_schema()
        if f"{own.domain}::{own.name}".removeprefix("::") in read
        and not onnx.defs.has(own.name, own.since_version, own.domain)
    ]


def onnx_signatures() -> dict[str, Any]:
    import onnx
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    def short(types: Iterable[str]) -> list[str]:
        return sorted(name[len("tensor(") : -1] if name.startswith("tensor(") else name for name in types)

    def kernels_of(schema: Any) -> list[Any]:
        kernels = cpu_kernels[schema.domain, schema.name]
        return [k for k in kernels if k.version_range[0] <= schema.since_version <= k.version_range[1]]

    def kernel_types(schema: Any) -> dict[str, list[str]]:
        found = defaultdict(set)
        for kernel in kernels_of(schema):
            for variable, types in kernel.type_constraints.items():
                found[variable].update(types)
        return {variable: short(found[variable]) for variable in sorted(found)}

    def attribute(attr: Any) -> list[Any]:
        return [int(attr.type), attr.default_value.SerializeToString().hex() if attr.default_value.type else None]

    cpu_kernels = defaultdict(list)
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            cpu_kernels[kernel.domain, kernel.op_name].append(kernel)
    table = defaultdict(list)
    schemas = [*onnx.defs.get_all_schemas_with_history(), *runtimes_own_schemas()]
    for schema in sorted(schemas, key=lambda schema: -schema.since_version):
        table[f"{schema.domain}::{schema.name}".removeprefix("::")].append(
            {
                "since": schema.since_version,
                "deprecated": schema.deprecated,
                "inputs": [port.type_str for port in schema.inputs],
                "outputs": [port.type_str for port in schema.outputs],
                "required": [
                    i for i, port in enumerate(schema.inputs[: schema.min_input]) if port.option.name != "Optional"
                ],
                "max_inputs": schema.max_input,
                "min_outputs": schema.min_output,
                "max_outputs": schema.max_output,
                "attrs": {name: attribute(attr) for name, attr in sorted(schema.attributes.items())},
                "required_attrs": sorted(name for name, attr in schema.attributes.items() if attr.required),
                "mixes_types": any(not port.is_homogeneous for port in schema.inputs),
                "has_kernel": bool(kernels_of(schema)) or schema.name == "Constant",
                "types": {c.type_param_str: short(c.allowed_type_strs) for c in schema.type_constraints},
                "kernels": kernel_types(schema),
                "has_body": schema.has_function or schema.has_context_dependent_function,
            }
            | ({"is_standard": False} if isinstance(schema, SimpleNamespace) else {})
        )
    return table


def main() -> None:
    import onnx

    tf_roots = [importlib.import_module(f"tensorflow.{name}").DESCRIPTOR for name in TF_MODULES]
    tf_node = {1: "name", 2: "op_type", 3: "inputs", 4: "device", 5: "attributes"}
    onnx_node = {1: "inputs", 2: "outputs", 3: "name", 4: "op_type", 5: "attributes", 7: "domain", 8: "overload"}
    write_messages(DIALECTS / "tf" / "format" / "messages.binpb", tf_roots, tf_node)
    write_messages(DIALECTS / "onnx" / "format" / "messages.binpb", [onnx.ModelProto.DESCRIPTOR.file], onnx_node)
    write_table(DIALECTS / "tf" / "format" / "signatures.tsv", tf_signatures())
    write_table(DIALECTS / "onnx" / "format" / "signatures.tsv", onnx_signatures())


if __name__ == "__main__":
    main()
