"""TFLite files: what TensorFlow's converter writes is copied exactly, and all of it survives an edit."""

import io
import struct
import zipfile

import litert
import numpy as np
import onnxruntime
import pytest
from litert import levels
from litert import weights as w

import gir
from gir.cli.main import run_command
from gir.dialects.tflite.format import writing
from gir.dialects.tflite.format.reading import Reader
from gir.io import storage

pytestmark = pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated", "ignore:Statistics for")

RNG = np.random.default_rng(0)
KERNEL, DEPTHWISE, MATRIX = (
    RNG.normal(size=shape).astype("f") / 4 for shape in ((3, 3, 4, 32), (3, 3, 32, 1), (32, 40))
)
IMAGE = RNG.normal(size=(1, 6, 6, 4)).astype("f")


@pytest.fixture(scope="module")
def converted():
    """Each kind of file, made when a test first needs it."""
    import tensorflow as tf

    def network(x, matrix=MATRIX):
        x = tf.nn.relu6(tf.nn.conv2d(x, KERNEL, 2, "SAME") + KERNEL[0, 0, 0])
        x = tf.nn.depthwise_conv2d(x, DEPTHWISE, [1, 1, 1, 1], "SAME", dilations=[2, 2])
        return tf.tanh(tf.reduce_mean(x, (1, 2)) @ matrix)

    def loop(x):
        def step(i, x):
            return i + 1, tf.cond(tf.reduce_sum(x) > 0, lambda: x * -0.5, lambda: x + 2)

        return tf.while_loop(lambda i, _: i < 5, step, (0, x))[1]

    def convert(function=network, **settings):
        traced = tf.function(lambda x: function(x), autograph=False).get_concrete_function(tf.TensorSpec(IMAGE.shape))
        converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
        for name, setting in settings.items():
            setattr(converter.target_spec if name.startswith("supported") else converter, name, setting)
        return converter.convert()

    small = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    integer = small | {"representative_dataset": lambda: [[IMAGE]]}
    blocks = MATRIX * (RNG.random((8, 40)) < 0.1).repeat(4, 0)
    makers = {
        "float": convert,
        "float16": lambda: convert(**small, supported_types=[tf.float16]),
        "hybrid": lambda: convert(**small),
        "int8": lambda: convert(**integer),
        "int16x8": lambda: convert(
            **integer, supported_ops=[tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
        ),
        "sparse": lambda: convert(lambda x: network(x, blocks), optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY]),
        "outside": lambda: convert(_experimental_use_buffer_offset=True),
        "loop": lambda: convert(loop),
    }
    made = {}
    return lambda kind: made.get(kind) or made.setdefault(kind, makers[kind]())


def tables(content):
    return Reader(content).model()


def edited(content):
    model = gir.load(content)
    gir.modify(model, metadata={"edited": "yes"})
    return gir.to_bytes(model)


@pytest.mark.parametrize("kind", ["float", "float16", "hybrid", "int8", "int16x8", "sparse", "outside", "loop"])
def test_what_the_converter_writes(converted, kind):
    content = converted(kind)
    model, wanted = gir.load(content), litert.run(content, [IMAGE])
    assert gir.to_bytes(model) == gir.to_bytes(gir.from_networkx(gir.to_networkx(model))) == content
    parsed = gir.parse(gir.to_text(model))
    assert not gir.diff(model, parsed)
    assert not gir.diff(model, gir.load(edited(content)))
    np.testing.assert_array_equal(litert.run(parsed, [IMAGE]), wanted)

    session = onnxruntime.InferenceSession(gir.to_bytes(model, "onnx"))
    tolerance = 0.04 if kind in ("hybrid", "int8", "int16x8") else 1e-5
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: IMAGE}), wanted, atol=tolerance)

    gir.optimize(model)
    result = gir.to_bytes(model)
    assert len(result) < len(content) + 256
    for xnnpack in (False, True):
        np.testing.assert_allclose(
            litert.run(result, [IMAGE], xnnpack), litert.run(content, [IMAGE], xnnpack), atol=1e-6
        )


@pytest.mark.parametrize("kind", ["float16", "hybrid", "int8", "sparse"])
def test_versions_are_the_converter_s(converted, kind):
    from gir.dialects.tflite.format.versions import version_for

    nodes = [node for node in gir.load(converted(kind)).nodes() if not node.domain]
    assert {n.op_type: version_for(n) for n in nodes} == {n.op_type: n.attrs["_operator"]["version"] for n in nodes}


def test_a_copy_is_written_from_the_nodes(converted):
    model = gir.load(content := converted("float"))
    convolution = next(node for node in model.graph if node.op_type == "CONV_2D")
    convolution.attrs = {**convolution.attrs, "stride_h": 3}  # Behind the graph's back.
    assert sum(a != b for a, b in zip(gir.to_bytes(model), content, strict=True)) == 1


def plain():
    return gir.to_bytes(litert.parse("x: float32[2,3]", f"y = ADD(NEG(NEG(x)), {w(3)})"))


def rebuilt(content, change):
    change(root := tables(content))
    return storage.read(writing.build(root))


def test_the_archive_moves_with_the_end_of_the_model():
    file = io.BytesIO(plain())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    assert gir.to_bytes(gir.load(file.getvalue())) == file.getvalue()
    result = edited(file.getvalue())
    with zipfile.ZipFile(io.BytesIO(result)) as archive:
        assert archive.read("labels.txt") == b"cat\ndog"
        assert struct.unpack("<I", result[-6:-2]) == (archive.start_dir,)  # It counts from the start of the file.
    gir.modify(model := gir.load(result), strip_metadata=True)
    assert b"labels" not in gir.to_bytes(model)


def test_weights_go_outside_when_they_must(monkeypatch, tmp_path):
    model = litert.parse("x: float32[1,40]", f"y = FULLY_CONNECTED(x, {w(40, 40)}, _)")
    wanted = litert.run(model, arrays := litert.inputs_for(model))
    monkeypatch.setattr(writing, "MAX_SIZE", 4096)
    content = gir.to_bytes(model)
    assert [buffer["size"] for buffer in tables(content)["buffers"] if "offset" in buffer] == [6400]
    assert content.index(b"outside flatbuffers") < len(content) - 6400
    np.testing.assert_array_equal(litert.run(content, arrays), wanted)
    with pytest.raises(gir.GirError, match="at most 2 GiB"):
        gir.save(model, tmp_path / "m.tflite", external_data=False)


@pytest.mark.parametrize(("data", "survives"), [(b"\x07", True), (b"\x07\0\0\0", True), (b"\x08\0\0\0", False)])
def test_an_option_that_is_newer_than_the_schema(data, survives):
    def add(root):
        root["subgraphs"][0]["operators"][-1]["builtin_options"][1]["unknown_fields"] = ((9, data, False),)

    model = gir.load(content := rebuilt(plain(), add))
    assert gir.to_bytes(model) == content
    assert gir.optimize(model).after == {"ADD": 1}
    if survives:
        (operator,) = tables(gir.to_bytes(model))["subgraphs"][0]["operators"]
        ((slot, kept, _),) = operator["builtin_options"][1]["unknown_fields"]
        assert (slot, kept[0]) == (9, 7)
    else:  # It may be an offset.
        with pytest.raises(gir.GirError, match="newer than gir"):
            gir.to_bytes(model)


def test_a_tensor_s_new_field_may_be_an_index_so_it_is_only_copied():
    content = rebuilt(
        plain(), lambda root: root["subgraphs"][0]["tensors"][0].update(unknown_fields=((20, b"\1", False),))
    )
    assert gir.to_bytes(gir.load(content)) == content
    with pytest.raises(gir.GirError, match="can be copied but not changed"):
        edited(content)


def test_operators_that_gir_does_not_know_are_kept():
    body = """a = custom::FlexErf(NEG(NEG(x))) {custom_options=base64 "AQID", output_dtypes=[float32]}
        y = BUILTIN_999(a) {output_dtypes=[int32]}"""
    model = gir.load(gir.to_bytes(litert.parse("x: float32[2]", body)))
    gir.optimize(model)
    flex, unknown = (node for node in gir.load(gir.to_bytes(model)).graph if node.inputs)
    assert (flex.op_type, flex.attrs["custom_options"], unknown.op_type) == ("FlexErf", b"\1\2\3", "BUILTIN_999")
    assert unknown.output.dtype.name == "int32"


def test_equal_weights_with_other_scales_share_only_their_bytes():
    def scaled(name, scale):
        attrs = f"input_quantization=[{levels(0.1)}, {levels(scale)}], output_quantization=[{levels(0.2)}]"
        return f"{name}: int8[4] = ADD(x, int8[4] [10, 20, -30, 40]) {{{attrs}}}\n"

    content = gir.to_bytes(litert.parse("x: int8[4]", scaled("y", 0.1) + scaled("z", 0.3), "y, z"))
    gir.optimize(model := gir.load(content))
    assert sum(node.op_type == "Constant" for node in model.graph) == 1
    np.testing.assert_array_equal(litert.run(model, x := litert.inputs_for(model)), litert.run(content, x))


def test_tensors_keep_names_that_are_missing_or_shared():
    def blur(root):
        for tensor, name in zip(root["subgraphs"][0]["tensors"], ("same", "same", None, "\udcff", "same"), strict=True):
            tensor.pop("name") if name is None else tensor.update(name=name)

    content = rebuilt(plain(), blur)
    names = [[t.get("name") for t in tables(file)["subgraphs"][0]["tensors"]] for file in (content, edited(content))]
    assert names[0] == names[1]


def test_signatures_and_their_state(tmp_path):
    import tensorflow as tf

    module, spec = tf.Module(), [tf.TensorSpec([2])]
    module.total = tf.Variable([1.0, 2.0])
    add = tf.function(lambda x: {"before": module.total + 0, "after": module.total.assign_add(x * 2)}, spec, False)
    scale = tf.function(lambda x: {"scaled": x * 2 * module.total}, spec, False)
    tf.saved_model.save(module, tmp_path, {"add": add, "scale": scale})
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()

    def calls(content, keys):
        lite = litert.interpreter(content)
        assert set(lite.get_signature_list()) == set(keys)
        return [
            {k: v.tolist() for k, v in lite.get_signature_runner(key)(x=np.float32([3, 4])).items()} for key in keys
        ]

    assert gir.to_bytes(gir.load(content)) == content
    for kept, keys in (((), ["add", "scale", "add"]), (["scale"], ["scale"])):
        gir.optimize(model := gir.load(content), signatures=kept)
        assert calls(gir.to_bytes(model), keys) == calls(content, [*keys, "add"])[: len(keys)]
    with pytest.raises(gir.GirError, match="whose state lasts between calls; --expose-state"):
        gir.convert(gir.load(content), "onnx", signatures=["add"])
    scaling = gir.convert(gir.load(content), "onnx", signatures=["scale"])
    assert gir.run(scaling, {"x": np.float32([3, 4])})["scaled"].tolist() == [6, 16]


def test_a_composite_stays_one_until_it_is_converted():
    call = (
        'y = STABLEHLO_COMPOSITE(x) {name="my.twice", decomposition=@twice, composite_attributes=base64 "AAABAAAkAQ=="}'
    )
    source = litert.parse(
        "x: float32[2]", call, rest="function twice(a: float32[2]) { r = ADD(a, NEG(NEG(a))) return r }"
    )
    model = gir.load(gir.to_bytes(source))
    assert gir.convert(model, "onnx").operator_counts() == {"Add": 1}
    assert gir.optimize(model).after == {"STABLEHLO_COMPOSITE": 1, "ADD": 1}
    assert litert.run(model, [np.float32([1, 2])])[0].tolist() == [2, 4]


def test_text_constants():
    content = gir.to_bytes(litert.parse("x: int32[2]", 'y = GATHER(string[3] ["a", "", "größe"], x)'))
    assert gir.to_bytes(gir.load(content)) == content
    assert litert.run(edited(content), [np.int32([2, 0])])[0].tolist() == ["größe".encode(), b"a"]


def test_damage_is_refused_in_words():
    content = plain()
    for end in range(8, len(content), 7):
        with pytest.raises(gir.GirError, match="damaged or cut short"):
            gir.load(content[:end])
    with pytest.raises(gir.GirError, match="names tensor 77"):
        gir.load(rebuilt(content, lambda root: root["subgraphs"][0].update(outputs=(77,))))


def test_an_onnx_model_becomes_a_file_with_a_signature(tmp_path):
    source = gir.parse(f"""model onnx 18
        graph(image: float32[n,3,8,8]) {{
          a = Relu(Conv(image, {w(4, 3, 3, 3)}, {w(4)}) {{pads=[1,1,1,1], strides=[2,2]}})
          b = Clip(Conv(a, {w(4, 1, 3, 3)}) {{group=4, pads=[1,1,1,1]}}, float32[] 0, float32[] 6)
          scores = Softmax(Gemm(Flatten(MaxPool(Add(a, b)) {{kernel_shape=[2,2], strides=[2,2]}}), {w(16, 5)}, {w(5)}))
          return scores
        }}""")
    gir.save(source, tmp_path / "m.onnx")
    path = tmp_path / "m.tflite"
    assert not run_command("convert", "gir", [str(tmp_path / "m.onnx"), "-o", str(path), "--verify"])
    counts = gir.load(path).operator_counts()
    assert (counts["DEPTHWISE_CONV_2D"], counts["RELU"], counts["RELU6"]) == (1, 0, 0)
    (image,) = litert.inputs_for(source, free=3)
    got = litert.interpreter(path.read_bytes(), xnnpack=True).get_signature_runner("serving_default")(image=image)
    np.testing.assert_allclose(got["scores"], gir.run(source, {"image": image})["scores"], atol=1e-5)


def test_verify_tells_a_changed_model():
    assert gir.verify(gir.load(plain()), gir.load(edited(plain())))
    assert not gir.verify(gir.load(plain()), litert.parse("x: float32[2,3]", f"y = SUB(x, {w(3)})"))


@pytest.mark.parametrize("command", ["summarize {}", "cost {}", "draw {}", "explain {} y", "diff {0} {0}"])
def test_the_commands_take_it(command, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(plain())
    name, *arguments = (word.format(path) for word in command.split())
    assert not run_command(name, "gir", arguments)


def test_quantize_weights_stores_bytes():
    model = litert.parse("x: float32[1,40]", f"y = FULLY_CONNECTED(x, {w(40, 40)}, _)")
    wanted = litert.run(model, arrays := litert.inputs_for(model))
    assert gir.optimize(model, passes="quantize_weights").after["DEQUANTIZE"] == 1
    np.testing.assert_allclose(litert.run(model, arrays), wanted, atol=0.1)


def test_an_output_that_a_dilated_convolution_leaves_empty_can_be_read():
    body = """blocks = SPACE_TO_BATCH_ND(x, int32[2] 2, pads)
        c = CONV_2D(blocks, float32[1,1,1,1] 2, float32[1] 0) {padding="VALID", stride_h=1, stride_w=1}
        y = ADD(BATCH_TO_SPACE_ND(c, int32[2] 2, pads), float32[1] 3)"""
    model = litert.parse("x: float32[n,4,4,1], pads: int32[2,2]", body)
    gir.optimize(model)
    assert "ADD" not in model.operator_counts()
    assert litert.run(model, [np.zeros((0, 4, 4, 1), "f"), np.zeros((2, 2), "i")])[0].shape == (0, 4, 4, 1)
