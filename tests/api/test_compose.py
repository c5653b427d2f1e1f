"""`compose` gives what the real runtimes do when they run the two models in turn."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import training
from referees import assert_same, onnx_model, random, run, tensorflow, tf_graph
from stored import snapshot

import gir
from gir.api.composition import driver
from gir.cli.main import dispatch

X, W, V = random(2, 3), random(3, 3), random(3, 3, seed=1)


def layer(weight=W, opset=18, last="Relu"):
    return onnx_model(f"g (float[n,3] x) => (float[n,3] y) {{ t = MatMul(x, w) y = {last}(t) }}", opset, w=weight)


def composed(*arguments, **keywords):
    """The result's message, and its notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        message = gir.to_message(gir.compose(*arguments, **keywords))
    if isinstance(message, onnx.ModelProto):
        onnx.checker.check_model(message, full_check=True)
    return message, "\n".join(str(note.message) for note in caught if note.category is gir.Note)


def ports(message):
    return [[value.name for value in side] for side in (message.graph.input, message.graph.output)]


def command(*words):
    return dispatch(["compose", *map(str, words)])


@pytest.mark.parametrize("result", ["c.onnx", "c"])
def test_surgery_acts_on_the_result(tmp_path, capsys, result):
    onnx.save(layer(), a := tmp_path / "a.onnx")
    flags = ["--rename", "y=scores", "--size", "n=2", "--input-type", "x=float64", "--json"]
    assert command(a, a, "-o", tmp_path / result, "--connect", "y=x", *flags, *["--verify"] * (result != "c")) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(port["name"], port["type"]) for port in report["inputs"] + report["outputs"]] == [
        ("x", "float64[2,3]"),
        ("scores", "float32[2,3]"),
    ]


def test_a_chain_across_opsets_and_names():
    a, b = layer(opset=11, last="Softmax"), layer(V, 18, "Tanh")
    first, second = gir.load(a), gir.load(b)
    result, notes = composed(first, second, {"y:0": "x"})
    assert ports(result) == [["x"], ["y"]] and result.opset_import[0].version == 18
    assert_same(run(result, {"x": X}), run(b, {"x": run(a, {"x": X})[0]}))
    assert "opset 11 to 18" in notes and "'w', 't'" in notes and "'inner/y'" in notes and "label" not in notes
    assert [gir.to_message(first), gir.to_message(second)] == [a, b]
    assert composed(a, b, {"y": "x"}, opset=15)[0].opset_import[0].version == 15


def test_side_by_side_keeps_inputs_and_size_labels_apart():
    a, b = layer(), layer(V)
    result, notes = composed(a, b)
    assert ports(result) == [["x", "x_2"], ["y", "y_2"]]
    assert [v.type.tensor_type.shape.dim[0].dim_param for v in result.graph.output] == ["n", "n_2"]
    assert "--connect x=x" in notes and "'n' is now 'n_2'" in notes
    assert_same(run(result, {"x": X, "x_2": V}), run(a, {"x": X}) + run(b, {"x": V}))
    shared, _ = composed(a, b, {"x": "x"})
    assert ports(shared) == [["x"], ["y", "y_2"]]
    assert_same(run(shared, {"x": X}), run(a, {"x": X}) + run(b, {"x": X}))


def test_stale_notes_do_not_make_the_models_share_a_buffer():
    a = onnx_model("g (float[n,3] x) => (float[n,3] y) <float[1,3] t> { t = Tanh(x) y = Neg(t) }")
    result, _ = composed(gir.load(a), gir.load(a))
    got = onnxruntime.InferenceSession(result.SerializeToString()).run(None, {"x": X, "x_2": V})
    assert_same(got, [-np.tanh(X), -np.tanh(V)])
    assert [info.type.tensor_type.shape.dim[0].dim_value for info in result.graph.value_info] == [0, 0]


def test_several_connections_defaults_and_outputs_that_pass_through():
    a = onnx_model("g (float[3] p, float[3] k) => (float[3] u, float[3] v, float[3] rest) "
                   "{ u = Neg(p) v = Add(p, k) rest = Abs(p) }", k=W[0])  # fmt: skip
    b = onnx_model("g (float[3] i, float[3] j, float[3] d, float[3] k) => (float[3] p, float[3] i) "
                   "{ p = Sum(i, j, d, k) }", d=W[1], k=W[2])  # fmt: skip
    result, notes = composed(a, b, [("u", "i"), ("u", "j"), ("v", "d")])
    assert ports(result) == [["p", "k", "k_2"], ["rest", "p_2", "i"]] and "'p_2'" in notes
    assert [tensor.name for tensor in result.graph.initializer] == ["k", "k_2"]
    p = V[0]
    assert_same(run(result, {"p": p}), [abs(p), -p + W[0] + W[2], -p])


def test_inner_tensors_and_chosen_outputs():
    a, b = layer(), layer(V, last="Tanh")
    result, _ = composed(a, b, {"t": "t"}, outputs=["second:y", "first:t"])
    assert ports(result) == [["x"], ["y", "t"]] and len(result.graph.initializer) == 1
    assert_same(run(result, {"x": X}), [np.tanh(X @ W), X @ W])
    result, _ = composed(a, b, {"y": "x"}, inputs=["first:t"], input_shapes={"t": [2, 3]})
    assert ports(result) == [["t"], ["y"]]
    assert_same(run(result, {"t": X}), [np.tanh(np.maximum(X, 0) @ V)])


@pytest.mark.parametrize(
    ("takes", "connect", "options", "message"),
    [
        ("int64[n,3]", {"y": "x"}, {}, "a float32.n,3., to 'x' of the second model, a int64.*element type"),
        ("float[3]", {"y": "x"}, {}, "cannot connect"),
        ("float[n,4]", {"y": "x"}, {}, "cannot connect"),
        ("seq(float[n,3])", {"y": "x"}, {}, "cannot connect"),
        ("float[n,3]", {"z": "x"}, {}, "first model has no output or tensor named 'z'; its outputs are 'y'"),
        ("float[n,3]", {"y": "xx"}, {}, "did you mean 'x'"),
        ("float[n,3]", [("y", "x"), ("t", "x:0")], {}, "connected twice"),
        ("float[n,3]", ["y=x"], {}, "such as"),
        ("float[n,3]", {}, {"outputs": ["y"]}, "write first:y or second:y"),
        ("float[n,3]", {}, {"outputs": ["first:y"]}, "nothing of the second"),
        ("float[n,3]", {"y": "x"}, {"inputs": ["second:x"]}, "is connected"),
        ("float[n,3]", {}, {"fast_math": True}, "gir optimize"),
        ("float[n,3]", {}, {"signatures": ["a"]}, "no signature 'a'"),
        ("float[n,3]", {}, {"checkpoint": "a"}, "no variables"),
        ("float[n,3]", {}, {"format": "graphdef", "opset": 18}, "for ONNX"),
    ],
)
def test_refusals(takes, connect, options, message):
    with pytest.raises(gir.GirError, match=message):
        gir.compose(layer(), onnx_model(f"g ({takes} x) => ({takes} y) {{ y = Identity(x) }}"), connect, **options)


def test_sizes_that_only_an_operator_needs():
    b = onnx_model("g (float[a,b] x) => (float[a,2] y) { y = MatMul(x, w) }", w=random(5, 2))
    with pytest.raises(gir.GirError, match=r"'y' \(MatMul\) fails"):
        gir.compose(layer(), b, {"y": "x"})
    fixed = onnx_model("g (float[1,3] x) => (float[1,3] z) { z = Neg(x) }")
    assert "only for inputs that fit" in composed(layer(), fixed, {"y": "x"})[1]


def test_functions_branches_and_metadata():
    def model(op):
        made = onnx_model(f"""g (float[n,3] x, bool c) => (float[n,3] y) {{
            t = local.F(x)
            y = If(c) <then_branch = a () => (float[n,3] r) {{ r = local.G(t) }},
                       else_branch = b () => (float[n,3] s) {{ s = Add(t, x) }}>
        }}
        <domain: "local", opset_import: ["": 18]> F (i) => (o) {{ o = {op}(i) }}
        <domain: "local", opset_import: ["": 18, "local": 1]> G (i) => (o) {{ o = local.F(i) }}""")
        onnx.helper.set_model_props(made, {"author": op, "same": "1", op: "own"})
        made.doc_string = made.graph.output[0].doc_string = op
        return made

    a, b = model("Sin"), model("Exp")
    result, notes = composed(a, b, {"y": "x", "c": "c"})
    for c in map(np.array, (True, False)):
        assert_same(run(result, {"x": X, "c": c}), run(b, {"x": run(a, {"x": X, "c": c})[0], "c": c}))
    assert [function.name for function in result.functions] == ["F", "G", "F_2", "G_2"] and "'author_2'" in notes
    metadata = {entry.key: entry.value for entry in result.metadata_props}
    assert metadata == {"author": "Sin", "author_2": "Exp", "same": "1", "Sin": "own", "Exp": "own"}
    assert (result.doc_string, result.graph.output[0].doc_string) == ("Sin\n\nExp", "Exp")


def test_other_domains():
    def model(domain, version, call):
        made = onnx_model(f"g (float[n,3] x) => (float[n,3] y) {{ y = {domain}.{call}(x) }}")
        made.opset_import.add(domain=domain, version=version)
        return made

    a, b = (model("ai.onnx.ml", version, "Binarizer<threshold=0.5>") for version in (1, 3))
    for pair in ((a, b), (layer(), b)):
        result, _ = composed(*pair, {"y": "x"})
        assert {entry.domain: entry.version for entry in result.opset_import}["ai.onnx.ml"] == 3
        assert_same(run(result, {"x": X}), run(b, {"x": run(pair[0], {"x": X})[0]}))
    with pytest.raises(gir.GirError, match="version 1 of the domain 'my'"):
        gir.compose(model("my", 1, "Op"), model("my", 2, "Op"), {"y": "x"})


@pytest.mark.parametrize("output", ["c.onnx", "a/m.onnx", "b/m.onnx"])
def test_data_files_of_one_name(tmp_path, output, capsys):
    for folder, weight in (("a", W), ("b", V)):
        (tmp_path / folder).mkdir()
        options = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
        onnx.save(layer(weight), tmp_path / folder / "m.onnx", **options)
    spared = [folder for folder in "ab" if not output.startswith(folder)]
    before = [snapshot(tmp_path / folder) for folder in spared]
    sources = tmp_path / "a/m.onnx", tmp_path / "b/m.onnx"
    assert command(*sources, "-o", tmp_path / output, "--connect", "y=x", "--json") == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["model"] == "second"
    assert [snapshot(tmp_path / folder) for folder in spared] == before and (tmp_path / f"{output}.data").exists()
    got = onnxruntime.InferenceSession(tmp_path / output).run(None, {"x": X})
    assert_same(got, [np.maximum(np.maximum(X @ W, 0) @ V, 0)])


def test_one_file_twice_has_its_weights_once(tmp_path):
    onnx.save(layer(), path := tmp_path / "m.onnx")
    result, _ = composed(path, path, {"y": "x"})
    assert len(result.graph.initializer) == 1
    assert_same(run(result, {"x": X}), [np.maximum(np.maximum(X @ W, 0) @ W, 0)])


def test_verify_runs_the_sources_and_not_what_was_made_of_them(tmp_path, monkeypatch, capsys):
    onnx.save(layer(), path := tmp_path / "m.onnx")
    words = [path, path, "--connect", "y=x", "--verify", "-o"]
    assert command(*words, tmp_path / "good.onnx") == 0 and "the same answers" in capsys.readouterr().err

    def spoiled(*arguments, join=driver.join):
        model = join(*arguments)
        model.graph.set_op_type(model.graph.node("y"), "Abs")
        return model

    monkeypatch.setattr(driver, "join", spoiled)
    assert command(*words, tmp_path / "bad.onnx") == 1 and "DIFFERENT" in capsys.readouterr().err
    assert not (tmp_path / "bad.onnx").exists()


def test_across_frameworks():
    a, b = tf_graph(lambda tf, x: tf.tanh(x @ V), x=X), layer(opset=13)
    wanted = run(b, {"x": run(a, {"x": X})[0]})
    result, _ = composed(a, b, {"y": "x"}, "onnx")
    assert ports(result) == [["x:0"], ["y"]] and result.opset_import[0].version == 13
    assert_same(run(result, {"x:0": X}), wanted)
    assert_same(run(composed(a, b, {"y:0": "x"})[0], {"x": X}, ["y"]), wanted)


@pytest.mark.parametrize("is_functional", [False, True])
def test_loops_of_one_name(is_functional):
    def loop(trips):
        def build(tf, x):
            (tf.enable_control_flow_v2 if is_functional else tf.disable_control_flow_v2)()
            try:
                return tf.while_loop(lambda i, v: i < trips, lambda i, v: (i + 1, tf.sin(v) * trips), (0, x))[1]
            finally:
                tf.enable_control_flow_v2()

        return tf_graph(build, x=X)

    a, b = loop(2), loop(3)
    for second in (a, b):
        result, _ = composed(a, second, {"y": "x"})
        assert_same(run(result, {"x": X}, ["y"]), run(second, {"x": run(a, {"x": X})[0]}))


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    """Two SavedModels with the same names for a weight, a counter, a table and its asset."""
    folder, tf = tmp_path_factory.mktemp("stateful"), tensorflow()
    for name, words, start in (("a", "p\nq\n", 10), ("b", "q\np\n", 200)):
        (vocabulary := folder / f"{name}_files" / "words.txt").parent.mkdir()
        vocabulary.write_text(words)
        with training.session() as opened:
            x, word = tf.placeholder(tf.float32, [], "x"), tf.placeholder(tf.string, [], "word")
            path = tf.constant(str(vocabulary))
            table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64, shared_name="table")
            fill = tf.raw_ops.InitializeTableFromTextFileV2(
                table_handle=table, filename=path, key_index=-2, value_index=-1
            )
            index = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=word, default_value=np.int64(-1))
            counter, scale = tf.Variable(float(start), name="counter"), tf.Variable(2.0, name="scale")
            y = x * scale + counter.assign_add(1.0) + tf.cast(index, tf.float32)
            opened.run([counter.initializer, scale.initializer])
            builder = tf.saved_model.Builder(str(folder / name))
            signature = tf.saved_model.predict_signature_def({"value": x, "word": word}, {"result": y})
            builder.add_meta_graph_and_variables(
                opened, ["serve"], {"serving_default": signature}, assets_collection=[path], main_op=fill
            )
            builder.save()
        vocabulary.unlink()
    return folder


@pytest.mark.parametrize("output", ["c", "c.pb"])
def test_variables_tables_and_assets(stateful, tmp_path, output):
    tf = tensorflow()
    assert command(stateful / "a", stateful / "b", "-o", tmp_path / output, "--connect", "result=value,word=word") == 0
    with tf.Graph().as_default(), tf.Session() as session:
        if output == "c":
            signature = tf.saved_model.load(session, ["serve"], str(tmp_path / "c")).signature_def["serving_default"]
            assert (sorted(signature.inputs), [*signature.outputs]) == (["value", "word"], ["result"])
        else:
            tf.import_graph_def(tf.GraphDef.FromString((tmp_path / output).read_bytes()), name="")
            session.run(["init", "init_all_tables"])
        got = [session.run("result:0", {"value:0": 1, "word:0": "q"}) for _ in range(2)]
    assert got == [(2 + 11 + 1) * 2 + 201, (2 + 12 + 1) * 2 + 202]


def test_tensorflow_2(tmp_path):
    tf = tensorflow()
    module = tf.Module()
    module.w = tf.Variable(W)
    module.f = tf.function(lambda x: {"y": x @ module.w}, input_signature=[tf.TensorSpec([None, 3])])
    tf.saved_model.save(module, path := str(tmp_path / "m"), signatures=module.f)
    assert command(path, path, "-o", path, "--connect", "y=x") == 1
    assert command(path, path, "-o", path, "--connect", "y=x", "--force") == 0
    assert_same([tf.saved_model.load_v2(path).signatures["serving_default"](x=tf.constant(X))["y"]], [X @ W @ W])
    (meta_graph,) = gir.to_message(gir.load(path)).meta_graphs
    assert [dim.size for dim in meta_graph.signature_def["serving_default"].outputs["y"].tensor_shape.dim] == [-1, 3]


def test_state_cannot_go_to_onnx(stateful):
    with pytest.raises(gir.GirError, match=r"the second model \(.*b\): .*'counter'"):
        gir.compose(layer(), stateful / "b")


def test_a_result_can_be_composed_again(stateful, tmp_path):
    connect = ["--connect", "result=value,word=word", "--json"]
    assert command(stateful / "a", stateful / "b", "-o", tmp_path / "c", *connect) == 0
    assert command(tmp_path / "c", tmp_path / "c", "-o", tmp_path / "d", *connect) == 0
    serve = tensorflow().saved_model.load_v2(str(tmp_path / "d")).signatures["serving_default"]
    once = (2 + 11 + 1) * 2 + 201
    constant = tensorflow().constant
    assert serve(value=constant(1.0), word=constant("q"))["result"] == (once * 2 + 11 + 1) * 2 + 201
