"""Text formats are read and written just as protobuf alone would, in far less memory."""

import tracemalloc

import numpy as np
import pytest
from google.protobuf import text_format

import gir
from gir.dialects.onnx.dialect import onnx
from gir.dialects.tf.dialect import tf
from gir.io import prototext, storage

RNG = np.random.default_rng(0)
NOISE = RNG.bytes(150_000)
AWKWARD = bytes(RNG.choice(list(b"\\\\\\\"'\n#xuN017 \xff"), 150_000).tolist())
SINGLES = [*np.frombuffer(NOISE, np.float32, 5000).tolist(), 0.0, -0.0, np.inf, -np.inf, 1e-45, 3.4028235e38, 1e16, 0.1]


def graph_def():
    graph = tf.messages.GraphDef()
    for content in (NOISE, AWKWARD, b"\\" * 301, b'"' * 300, b"a" * 140_000, b"short"):
        graph.node.add(name="größe" * 100).attr["value"].tensor.tensor_content = content
    tensor = graph.node.add().attr["value"].tensor
    tensor.string_val.extend([b"", NOISE[:999], b"x", AWKWARD[:999]])
    tensor.float_val.extend(SINGLES)
    tensor.double_val.extend(RNG.standard_normal(100) * 1e20)
    tensor.int_val.extend(range(-40, 40))
    tensor.uint64_val.extend([2**64 - 1] * 40)
    tensor.bool_val.extend([True] * 40)
    graph.node.add().attr["types"].list.type.extend([1, 3] * 40)
    return graph


def model_proto():
    model = onnx.messages.ModelProto()
    model.graph.initializer.add(raw_data=NOISE, int64_data=[-(2**63), 2**63 - 1] * 30, float_data=SINGLES)
    model.graph.node.add().attribute.add(ints=range(50), floats=SINGLES[:40], s=NOISE[:400])
    return model


def meta_graph_def():
    meta = tf.messages.MetaGraphDef()
    meta.meta_info_def.any_info.Pack(tf.messages.TensorProto(tensor_content=NOISE[:999], int_val=range(99)))
    meta.collection_def["numbers"].int64_list.value.extend(range(99))
    return meta


MESSAGES = [(tf, graph_def), (onnx, model_proto), (tf, meta_graph_def)]


def by_protobuf(text, kind, pool):
    try:
        return text_format.Merge(text, kind(), descriptor_pool=pool).SerializeToString(deterministic=True)
    except text_format.ParseError as error:
        return f"its text cannot be read: {' '.join(str(error).split())[:300]}"


def by_gir(text, kind, messages):
    try:
        return messages.from_text(text.encode(), kind())
    except gir.GirError as error:
        return str(error)


@pytest.mark.parametrize(("dialect", "make"), MESSAGES)
def test_what_is_written_is_what_protobuf_prints(dialect, make):
    message = make()
    written = dialect.messages.finished(message.SerializeToString(), message.DESCRIPTOR.name, as_text=True)
    assert storage.read(written) == text_format.MessageToString(message, descriptor_pool=dialect.messages.pool).encode()


@pytest.mark.parametrize(("dialect", "make"), MESSAGES)
@pytest.mark.parametrize("style", [{}, {"as_one_line": True}, {"use_short_repeated_primitives": True}])
def test_what_is_read_is_what_protobuf_parses(dialect, make, style):
    message, pool = make(), dialect.messages.pool
    text = text_format.MessageToString(message, descriptor_pool=pool, **style)
    assert by_gir(text, type(message), dialect.messages) == by_protobuf(text, type(message), pool)


LONG, INTS = r"\001a\"" * 200, "int_val: 7\n" * 99


@pytest.mark.parametrize(
    "text",
    [
        f'tensor_content: "{LONG}" "between" \'{LONG}\'',
        f'tensor_content: "{LONG}"\ntensor_content: "{LONG}again"',
        *(f'tensor_content: "{LONG}{odd}"' for odd in (r"\xf", r"\x41", r"\u00e9", "é", r"\777", r"\x", r"\\u", "\\")),
        f'# "{LONG} {"int_val: 1 " * 50}\ndtype: DT_FLOAT # it\'s\nstring_val: "{"1, " * 50}"',
        f'tensor_content: "{LONG * 9}',
        f'tensor_content: "{LONG * 9}\nint_val: 1',
        f'tensor_content: "{LONG}" oops: 1',
        f'int_val: "{LONG}"',
        f'resource_handle_val {{ name: "{LONG}" }}',
        f'resource_handle_val {{ name: "{LONG}\\377" }}',
        f'tensor_content: "{LONG}"\n{INTS}oops: 1',
        f"variant_val {{ tensors {{\n{INTS}",
        *(f"{INTS}int_val: {odd}\n{INTS}" for odd in ("010", "0x10", "1.5", "nan", "4294967296", "-0", "1e3")),
        *(f"float_val: [{'1, ' * 50}{odd}, {'2.5e-3, ' * 50}3]" for odd in ("1f", "01", "1e99", "-inf", "-0", "x")),
        *(f"{name}: 1\n" * 50 for name in ("oops", "bool_val", "version_number", "dtype", "string_val")),
        INTS.replace("\n", "\r\n"),
        f"tensor_shape {{ dim: [{'1, ' * 50}] }}",
    ],
    ids=lambda text: "",
)
def test_odd_and_faulty_text_gets_protobufs_verdict(text):
    kind = tf.messages.TensorProto
    assert by_gir(text, kind, tf.messages) == by_protobuf(text, kind, tf.messages.pool)


def test_protobuf_sees_none_of_the_weights(monkeypatch):
    tensor = tf.messages.TensorProto(tensor_content=NOISE, float_val=SINGLES, int64_val=range(5000))
    written = storage.read(prototext.printed(tensor, tf.messages.pool))
    assert tensor.ByteSize() < 100  # What it was given to print.
    parsed = []
    monkeypatch.setattr(text_format, "MergeLines", lambda lines, *_, **__: parsed.extend(lines))
    monkeypatch.setattr(prototext, "_restore", lambda *_: [])
    prototext.parse(written, tensor, tf.messages.pool)
    assert len("".join(parsed)) < 500


@pytest.mark.parametrize("name", ["model.pbtxt", "model.onnx.pbtxt"])
def test_memory_stays_near_the_size_of_the_file(name, tmp_path):
    weights = RNG.standard_normal(250_000).astype(np.float32)
    model = gir.Model("onnx" if "onnx" in name else "tf")
    with gir.Edit(model.graph) as b:
        b.add_output(b(gir.ops.Add, b.add_input("x", gir.Type("float32", [1])), b.constant(weights)), "y")
    gir.save(model, path := tmp_path / name)
    gir.load(path)  # Whatever they import is no part of it.
    tracemalloc.start()
    try:
        gir.save(loaded := gir.load(path), tmp_path / f"again.{name}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * path.stat().st_size
    assert np.array_equal(loaded.graph.node("y").operands[1].array(), weights)
