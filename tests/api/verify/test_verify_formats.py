"""`--verify` between every two formats, on ONNX Runtime and TensorFlow."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from referees import onnx_model, random, tensorflow

import gir
from gir.api import saving
from gir.cli.main import dispatch
from gir.io.formats import FORMATS

WEIGHTS = random(3, 4)
RUNTIMES = {"onnx": "ONNX Runtime", "tf": "TensorFlow", "tflite": "LiteRT"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """For each format, the arguments that name one model as its own framework writes it."""
    folder, tf = tmp_path_factory.mktemp("sources"), tensorflow()
    paths = {name: str(folder / f"{name}{format.suffix}") for name, format in FORMATS.items()}
    model = onnx_model("g (float[n,3] x) => (float[n,4] y) { p = MatMul(x, w)\n y = Tanh(p) }", w=WEIGHTS)
    onnx.save(model, paths["onnx"])
    (folder / paths["onnx_text"]).write_text(text_format.MessageToString(model))
    with tf.Session(graph=tf.Graph()) as session:
        x = tf.placeholder(tf.float32, [None, 3], name="x")
        weights = tf.Variable(WEIGHTS, name="w")
        y = tf.tanh(x @ weights, name="y")
        session.run(weights.initializer)
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
        saver = tf.train.Saver()
        checkpoint = saver.save(session, str(folder / "values"), write_meta_graph=False)
        signatures = {"serving_default": tf.saved_model.predict_signature_def({"x": x}, {"y": y})}
        for suffix, as_text in (("", False), ("_text", True)):
            tf.io.write_graph(frozen, str(folder), paths[f"graphdef{suffix}"], as_text)
            saver.export_meta_graph(paths[f"metagraph{suffix}"], as_text=as_text)
            builder = tf.saved_model.Builder(paths[f"saved_model{suffix}"])
            builder.add_meta_graph_and_variables(session, ["serve"], signatures, saver=saver)
            builder.save(as_text)
    Path(paths["tflite"]).write_bytes(tf.lite.TFLiteConverter.from_saved_model(paths["saved_model"]).convert())
    with_values = ["--checkpoint", checkpoint]
    return {name: [path, *with_values * name.startswith("metagraph")] for name, path in paths.items()}


def job(command, sources, source, target, folder):
    output = folder / f"out{FORMATS[target].suffix}"
    is_copy = command == "convert" and FORMATS[source].dialect == FORMATS[target].dialect
    outputs = ["--outputs", "y"] * (source.startswith("metagraph") and not is_copy)
    return dispatch([command, *sources[source], *outputs, "-o", str(output), "--format", target, "--verify"]), output


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_converting(sources, source, target, tmp_path, capsys):
    status, output = job("convert", sources, source, target, tmp_path)
    report = capsys.readouterr().err
    assert status == 0 and output.exists(), report
    runtimes = dict.fromkeys(RUNTIMES[FORMATS[f].dialect] for f in (source, target))
    assert "the same answers on 3 sample(s)" in report
    assert f"run by {' and '.join(runtimes)}, optimizer off and on" in report


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(["graphdef", "metagraph", "saved_model", "onnx"], repeat=2))
)
def test_optimizing(sources, source, target, tmp_path, capsys):
    status, output = job("optimize", sources, source, target, tmp_path)
    report = capsys.readouterr().err
    assert status == 0 and output.exists() and "the same answers" in report, report


@pytest.mark.parametrize(("source", "target"), list(itertools.product(["saved_model", "onnx"], FORMATS)))
def test_a_fault_in_writing_is_caught(sources, source, target, tmp_path, capsys, monkeypatch):
    def spoiled(model, format):
        model, notes = translated(model.copy(), format)
        if written:  # The result is written first, and the original after it.
            return model, notes
        written.append(format.name)
        for node in [node for node in model.nodes() if node.op_type in ("Tanh", "TANH")]:
            node.graph.set_op_type(node, {"Tanh": "Sin", "TANH": "SIN"}[node.op_type])
        return model, notes

    translated, written = saving._translated, []
    monkeypatch.setattr(saving, "_translated", spoiled)
    status, output = job("convert", sources, source, target, tmp_path)
    assert status == 1 and not output.exists() and written == [target]
    assert f"writing the result as {target} is at fault" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["", ".pb", ".meta"])
def test_outputs_whose_names_tensorflow_forbids_pair_up(suffix, tmp_path, capsys):
    model = onnx_model("g (float[n] x) => (float[n] a, float[n] b) { a = Sin(x)\n b = Cos(x) }")
    for node, output, name in zip(model.graph.node, model.graph.output, ["out 0", "out:0"], strict=True):
        node.output[0] = output.name = name
    onnx.save(model, tmp_path / "in.onnx")
    assert dispatch(["convert", str(tmp_path / "in.onnx"), "-o", str(tmp_path / f"out{suffix}"), "--verify"]) == 0
    assert capsys.readouterr().err.count("  error ") == 2


def test_two_keys_for_one_tensor_get_one_array(tmp_path):
    tf = tensorflow()
    with tf.Session(graph=tf.Graph()) as session:
        x = tf.placeholder(np.float32, [None], name="x")
        tf.saved_model.simple_save(session, str(tmp_path / "saved"), {"a": x, "b": x}, {"y": tf.sin(x)})
    assert gir.verify(tmp_path / "saved", gir.convert(gir.load(tmp_path / "saved"), "onnx"))


@pytest.mark.parametrize("source", ["metagraph", "saved_model"])
def test_the_saver_is_not_run(sources, source, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    assert job("convert", sources, source, "metagraph", tmp_path)[0] == 0
    assert not list(here.iterdir())


def test_a_signature_that_writes_a_file_is_refused(tmp_path):
    tf, module = tensorflow(), tensorflow().Module()
    log = tmp_path / "log"

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def logged(x):
        tf.io.write_file(str(log), "ran")
        return x + 1

    plain = tf.function(lambda x: x + 1, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, str(tmp_path / "m"), {"logged": logged, "plain": plain})
    with pytest.raises(gir.GirError, match="would write a file"):
        gir.verify(tmp_path / "m", tmp_path / "m")
    assert gir.verify(tmp_path / "m", tmp_path / "m", signatures=["plain"])
    assert not log.exists()
