"""Models of one ONNX node, and holding all that gir does with them to ONNX Runtime's answers."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gir
from tests.support import referees


class Fed(NamedTuple):
    """An operand that is an input of the model. `free` names its first sizes, with `_` for one that is fixed."""

    array: np.ndarray
    free: str = ""


def single_node(op_type, *operands, results=1, opset=18, version=1, **attrs):
    """The model and its feeds. Operands are `Fed`, None or constants. `results` is a count, or says which are named."""
    domain, _, op_type = op_type.rpartition("::")
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    outputs = [f"y{i}" * named for i, named in enumerate([1] * results if isinstance(results, int) else results)]
    graph = helper.make_graph([helper.make_node(op_type, names, outputs, domain=domain, **attrs)], "g", [], [])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    feeds = {}
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Fed):
            array = feeds[name] = np.asarray(operand.array)
            labels = operand.free.ljust(array.ndim, "_")
            shape = [size if label == "_" else label for label, size in zip(labels, array.shape, strict=True)]
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        elif operand is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
    imports = [helper.make_opsetid(*pair) for pair in {domain: version, "": opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def lowered(message):
    model = gir.load(message)
    gir.Pipeline("to_standard_onnx(ml=true)").run(model)
    return gir.to_message(model)


def _as_text(array):
    decoded = np.frompyfunc(lambda item: item.decode() if isinstance(item, bytes) else item, 1, 1)
    return decoded(array) if array.dtype == object else array


def check_everywhere(message, feeds, tolerance=1e-5):
    """It is inferred, costed, run, kept by `optimize`, lowered and converted, all with the runtime's answers."""
    wanted, names = referees.run(message, feeds), referees.output_names(message)

    def check(got):
        referees.assert_same(list(map(_as_text, got)), wanted, tolerance)

    model = gir.load(message)
    graph = model.graph
    encoded = {graph.value(name): gir.Tensor.of(array).numpy() for name, array in feeds.items()}
    check(referees.interpreter.run(graph, encoded, list(map(graph.value, names))))
    for name, answer in zip(names, wanted, strict=True):
        value = graph.value(name)
        assert value.shape is not None and not value.type.contradicts(gir.Tensor.of(answer).type)
    node = graph.value(names[0]).node
    node.op.flops(node.output, *node.operands)
    gir.optimize(model)
    assert model.operator_counts() == {node.op_type: 1}

    standard = lowered(message)
    assert [entry.domain for entry in standard.opset_import] == [""]
    assert all(onnx.defs.has(node.op_type, standard.opset_import[0].version) for node in standard.graph.node)
    check(referees.run(standard, feeds))
    check(referees.run(gir.to_message(gir.convert(gir.load(message), "graphdef")), feeds, names))
