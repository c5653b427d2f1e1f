"""Opening and saving: nothing is lost, whatever the file and whatever goes wrong."""

import codecs
import contextlib
import os
import random as stdlib_random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from referees import assert_same, onnx_model, random, run, tensorflow, tf_graph

import gir
from gir.exporters.writer import filling
from gir.io import storage, wire
from gir.ir import checker

UNKNOWN_FIELD = b"\xfa\x3f\x03new"


def onnx_example():
    text = "g (float[n,64] x) => (float[n,64] y) { a=MatMul(x, w)\n b=Identity(a)\n c=Tanh(b)\n y=MatMul(c, v) }"
    return onnx_model(text, w=random(64, 64), v=random(64, 64, seed=1))


def tf_example():
    def build(tf, x):
        return tf.function(tf.tanh)(tf.matmul(x, random(64, 64)))

    return tf_graph(build, x=(np.float32, [None, 64]))


EXAMPLES = {".onnx": onnx_example, ".pb": tf_example}
FEEDS = {"x": random(2, 64)}


def shuffled(data):
    """The same message with its fields in another order, and one that no schema knows."""
    records = sorted(wire.records(data), key=lambda record: -record[0])
    return b"".join(storage.read(wire.record(*record)) for record in records) + UNKNOWN_FIELD


@pytest.mark.parametrize("suffix", EXAMPLES)
def test_open_then_save_gives_the_same_bytes(tmp_path, suffix):
    path = tmp_path / f"modèle{suffix}"
    path.write_bytes(data := shuffled(EXAMPLES[suffix]().SerializeToString()))
    gir.save(gir.load(path), path)
    assert path.read_bytes() == data
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("suffix", EXAMPLES)
def test_after_an_edit_the_other_nodes_keep_their_bytes(suffix):
    message = EXAMPLES[suffix]()
    for node in message.graph.node if suffix == ".onnx" else message.node:
        node.MergeFromString(UNKNOWN_FIELD)
    model = gir.load(message)
    edited = next(node for node in model.graph if node.op_type == "MatMul")
    model.graph.set_attrs(edited, {"_note": "x"})
    data = gir.to_bytes(model)
    others = [storage.read(node.raw) for node in model.graph if node.raw and node is not edited]
    assert len(others) >= 3 and all(raw in data for raw in others)
    again = gir.load(data).graph.node(edited.title)
    assert again.attrs["_note"] == "x" and storage.read(again.raw).endswith(UNKNOWN_FIELD)


def test_text_as_people_save_it(tmp_path):
    message = tf_example()
    text = "# exported by hand\n\n" + text_format.MessageToString(message)
    path = tmp_path / "named_wrongly.pb"
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert gir.to_message(gir.load(path)) == message
    gir.save(gir.load(path), tmp_path / "out.pbtxt")
    assert text_format.Parse((tmp_path / "out.pbtxt").read_text(), type(message)()) == message


def test_text_refuses_to_drop_unknown_fields(tmp_path):
    with pytest.raises(gir.GirError, match="save it as binary"):
        gir.save(gir.load(tf_example().SerializeToString() + UNKNOWN_FIELD), tmp_path / "out.pbtxt")


def test_graphs_and_concrete_functions_load():
    tf = tensorflow()
    function = tf.function(lambda x: x * 2.0).get_concrete_function(tf.TensorSpec([2], tf.float32))
    assert gir.to_message(gir.load(function.graph)) == function.graph.as_graph_def()
    assert [pin.name for pin in gir.load(function).graph.outputs] == ["Identity"]


def test_add_shapes():
    graph_def = gir.to_message(
        gir.load(tf_graph(lambda tf, x: tf.transpose(x), x=(np.float32, [None, 3]))), add_shapes=True
    )
    assert [dim.size for dim in graph_def.node[-1].attr["_output_shapes"].list.shape[0].dim] == [3, -1]
    notes = gir.to_message(gir.load(onnx_example()), add_shapes=True).graph.value_info
    assert [onnx.helper.printable_type(note.type) for note in notes] == ["FLOAT, nx64"] * 3


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\x1c\x00\x00\x00TFL3", "TFLite file that is damaged"),
        (b"\x80\x02\x8a\n", "PyTorch"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        ("node {}".encode("utf-16"), "UTF-8"),
        (b"node { nam: 'x' }", "1:8"),
        (b"hello, world", "not a"),
    ],
)
def test_foreign_files_get_one_line(tmp_path, data, advice):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(gir.GirError, match=advice) as refusal:
        gir.load(tmp_path / "m.onnx")
    assert "m.onnx" in str(refusal.value) and "\n" not in str(refusal.value)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        place = rng.randrange(len(data))
        data[place : place + rng.choice((0, 1, 1, 1, 3))] = rng.randbytes(rng.choice((0, 1, 1, 1)))
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


@pytest.mark.parametrize("dialect", ["tf", "onnx"])
@pytest.mark.filterwarnings("ignore::gir.Note")
def test_damaged_files_open_or_are_refused(dialect, monkeypatch):
    monkeypatch.setattr(checker, "strict", False)  # As users run it.
    onnx_text = "g (float[n,2] x) => (float[2,n] y) { a = Add(x, w)\n b = Identity(a)\n y = Transpose<perm=[1,0]>(b) }"
    message = onnx_model(onnx_text, w=random(2))
    if dialect == "tf":
        message = tf_graph(lambda tf, x: tf.function(tf.transpose)(x + random(2)), x=random(3, 2))
    rng, opened = stdlib_random.Random(0), 0
    for _ in range(3000):
        with contextlib.suppress(gir.GirError):
            model = gir.load(damaged(message.SerializeToString(deterministic=True), rng))
            opened += 1
            gir.optimize(model)
            gir.to_bytes(model)
    assert 100 < opened < 2900


def save_external(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(onnx_example(), folder / "m.onnx", save_as_external_data=True, location=location)
    return folder / "m.onnx"


def test_external_data_travels_with_the_model(tmp_path):
    source = save_external(tmp_path / "a")
    gir.save(gir.load(source), tmp_path / "b" / "m.onnx")
    for name in ("m.onnx", "weights.bin"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()
    assert_same(run(gir.to_message(gir.load(source)), FEEDS), run(onnx_example(), FEEDS))


def test_another_models_data_file_is_left_alone(tmp_path):
    model = gir.load(save_external(tmp_path / "a"))
    (tmp_path / "weights.bin").write_bytes(b"someone else's")
    gir.save(model, tmp_path / "m.onnx")
    assert (tmp_path / "weights.bin").read_bytes() == b"someone else's"
    assert_same(run(onnx.load(tmp_path / "m.onnx"), FEEDS), run(onnx_example(), FEEDS))


def test_dropped_weights_leave_the_data_file(tmp_path):
    model = gir.load(source := save_external(tmp_path))
    gir.optimize(model, outputs=["c"])
    gir.save(model, source)
    assert (tmp_path / "m.onnx.data").stat().st_size == 64 * 64 * 4
    assert_same(run(onnx.load(source), FEEDS), [np.tanh(FEEDS["x"] @ random(64, 64))])


@pytest.mark.parametrize("location", ["../secret", "/etc/hostname", "..\\secret", "link"])
def test_a_model_cannot_read_outside_its_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(1 << 16))
    source = save_external(tmp_path / "a")
    (tmp_path / "a" / "link").symlink_to(tmp_path / "secret")
    message = onnx.load(source, load_external_data=False)
    message.graph.initializer[0].external_data[0].value = location
    source.write_bytes(message.SerializeToString())
    with pytest.raises(gir.GirError, match="outside"):
        gir.load(source)


def test_a_cache_of_links_opens(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights.bin"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"hash-of-{name}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/hash-of-{name}")
    assert_same(run(gir.to_message(gir.load(tmp_path / "snapshot" / "m.onnx")), FEEDS), run(onnx_example(), FEEDS))


def test_an_input_that_changed_is_an_error(tmp_path):
    onnx.save(onnx_example(), path := tmp_path / "m.onnx")
    model = gir.load(path)
    with open(path, "ab") as file:
        file.write(b"x")
    with pytest.raises(gir.GirError, match="changed on disk"):
        gir.save(model, tmp_path / "out.onnx")
    assert os.listdir(tmp_path) == ["m.onnx"]


@pytest.mark.parametrize("name", ["out.pb", "out"])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_fault_while_saving_leaves_the_old_output(tmp_path, monkeypatch, name, fault):
    def snapshot():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def fail(output, offset, leaf):
        output.write(b"partial")
        raise fault

    gir.save(gir.load(tf_example()), tmp_path / name)
    before = snapshot()
    monkeypatch.setattr(filling, "_write_leaf", fail)
    with pytest.raises((gir.GirError, KeyboardInterrupt)):
        gir.save(gir.load(tmp_path / name), tmp_path / name)
    assert snapshot() == before


def test_saving_never_destroys_another_folder(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(gir.GirError, match="not a SavedModel"):
        gir.save(gir.load(tf_example()), tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_saving_without_linux_system_calls(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)
    (tmp_path / "m.pb").write_bytes(data := tf_example().SerializeToString())
    for _ in range(2):
        gir.save(gir.load(tmp_path / "m.pb"), tmp_path / "saved")
    gir.save(gir.load(tmp_path / "m.pb"), tmp_path / "copy.pb")
    assert (tmp_path / "copy.pb").read_bytes() == data
    assert sorted(os.listdir(tmp_path)) == ["copy.pb", "m.pb", "saved"]


@pytest.mark.parametrize("target", EXAMPLES)
def test_output_does_not_depend_on_hash_seeds_or_frameworks(tmp_path, target):
    (tmp_path / "m.pb").write_bytes(tf_example().SerializeToString())
    script = (
        "import sys; sys.modules.update(tensorflow=None, onnxruntime=None, onnx=None);"
        "from gir.cli.main import main; main()"
    )
    for seed in "12":
        command = [sys.executable, "-c", script, "optimize", "m.pb", "-o", f"{seed}{target}"]
        subprocess.run(command, cwd=tmp_path, check=True, env={**os.environ, "PYTHONHASHSEED": seed})
    assert (tmp_path / f"1{target}").read_bytes() == (tmp_path / f"2{target}").read_bytes()


def test_a_tiny_file_cannot_ask_for_gigabytes():
    def build(tf, x):
        return tf.reduce_sum(tf.constant(1.0, shape=[2]) * x)

    message = tf_graph(build, x=(np.float32, []))
    next(node for node in message.node if node.op == "Const").attr["value"].tensor.tensor_shape.dim[0].size = 2**40
    model = gir.load(message)
    gir.optimize(model)
    assert len(gir.to_bytes(model)) < 1000
    with pytest.raises(gir.GirError, match="too large to spell out"):
        gir.convert(model, "onnx")


def test_a_kill_while_saving_leaves_the_old_output(tmp_path):
    (tmp_path / "m.pb").write_bytes(data := tf_example().SerializeToString())
    script = (
        "import os, gir; from gir.exporters.writer import filling; model = gir.load('m.pb'); gir.optimize(model);"
        "filling._write_leaf = lambda output, *_: (output.write(b'half'), output.flush(), os._exit(9));"
        "gir.save(model, 'm.pb')"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert (tmp_path / "m.pb").read_bytes() == data


def test_runaway_nesting_is_refused():
    graph = b""
    for _ in range(500):
        attribute = wire.field(1, b"body") + storage.read(wire.field(6, graph))
        graph = wire.field(1, wire.field(4, b"Loop") + wire.field(5, attribute))
    with pytest.raises(gir.GirError, match="nested more than"):
        gir.load(b"\x08\x08" + wire.field(7, graph))


def test_a_saved_model_opens_by_its_file(tmp_path):
    gir.save(gir.load(tf_example()), tmp_path / "saved")
    by_folder, by_file = gir.load(tmp_path / "saved"), gir.load(tmp_path / "saved" / "saved_model.pb")
    assert by_file.format == "saved_model" and gir.to_bytes(by_file) == gir.to_bytes(by_folder)
