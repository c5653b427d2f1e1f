import shutil

import numpy as np
import pytest
from referees import assert_same, onnx_model, random, run, tensorflow, tf_graph
from training import (
    STATE,
    command,
    operators,
    read_graph,
    run_graph,
    save_checkpoint,
    save_v1,
    serve_v1,
    serve_v2,
    session,
    variable,
)

import gir
from gir.passes.tf.packaging import for_loaders

X, W = random(2, 3), random(3, 3)
WORDS = np.array([b"pear", b"stone", b"apple"], object)


def assert_serves_alike(original, result, calls, key="serving_default"):
    wanted = serve_v1(original, calls, key)
    for got in (serve_v1(result, calls, key), serve_v2(result, calls, key)):
        for answer, right in zip(got, wanted, strict=True):
            assert answer.keys() == right.keys()
            assert_same([answer[name] for name in right], right.values())


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def vocabulary(tf, folder):
    (folder / "words.txt").write_text("apple\npear\n")
    return tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), 2
    )


@pytest.fixture(scope="module")
def modern(tmp_path_factory):
    """A TensorFlow 2 model with variables of one name, a counter, a table from an asset, and three signatures."""
    tf, folder = tensorflow(), tmp_path_factory.mktemp("modern")
    module = tf.Module()
    module.second, module.first = tf.Variable(W, name="w"), tf.Variable(W.T.copy(), name="w")
    module.calls, module.table = tf.Variable(10.0), vocabulary(tf, folder)

    def traced(function, spec):
        return tf.function(function, autograph=False).get_concrete_function(spec)

    matrix, words = tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([None], tf.string, name="words")
    signatures = {
        "serving_default": traced(lambda x: {"y": x @ module.first @ module.second, "same": x}, matrix),
        "count": traced(lambda x: {"y": x @ module.first * module.calls.assign_add(1.0)}, matrix),
        "embed": traced(lambda words: {"rows": tf.gather(module.second, module.table.lookup(words))}, words),
    }
    tf.saved_model.experimental.save(module, str(folder / "model"), signatures)
    (folder / "words.txt").unlink()
    return folder / "model"


@pytest.fixture(scope="module")
def classic(tmp_path_factory):
    """A TensorFlow 1 model with partitioned variables, a table from an asset, and a signature fed halfway."""
    tf, folder = tensorflow(), tmp_path_factory.mktemp("classic")
    with session() as opened:
        words = tf.placeholder(tf.string, [None], "text")
        parts = tf.get_variable("parts", initializer=tf.constant(W), partitioner=tf.fixed_size_partitioner(2))
        rows = tf.identity(tf.nn.embedding_lookup(parts, vocabulary(tf, folder).lookup(words), "div"), "rows")
        y = tf.matmul(rows, variable("w", W, resource=False), name="product")
        total = tf.assign_add(parts._get_variable_list()[0], tf.ones([2, 3]))
        signatures = {
            "serving_default": ({"words": words}, {"y": y}),
            "from_rows": ({"rows": rows}, {"y": y}),
            "grow": ({"words": words}, {"total": tf.identity(total)}),
        }
        assets = tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS)
        save_v1(opened, folder / "model", signatures, main_op=tf.tables_initializer(), assets_collection=assets)
    (folder / "words.txt").unlink()
    return folder / "model"


def test_an_unedited_model_is_copied_byte_for_byte(modern, classic, tmp_path):
    for original in (modern, classic):
        assert command("convert", original, "-o", tmp_path / "copy") == 0
        assert files_of(tmp_path / "copy") == files_of(original)


@pytest.mark.parametrize("job", ["optimize", "freeze"])
def test_every_signature_of_a_modern_model_serves(modern, tmp_path, job):
    assert command(job, modern, "-o", tmp_path / "out") == 0
    assert_serves_alike(modern, tmp_path / "out", [{"x": X}])
    assert_serves_alike(modern, tmp_path / "out", [{"x": X}] * 2, "count")
    assert_serves_alike(modern, tmp_path / "out", [{"words": WORDS}], "embed")
    stored = tensorflow().train.list_variables(str(tmp_path / "out/variables/variables"))
    assert stored == [("_CHECKPOINTABLE_OBJECT_GRAPH", []), ("calls/.ATTRIBUTES/VARIABLE_VALUE", [])]


def test_a_chosen_signature_leaves_nothing_of_the_others(modern, tmp_path):
    assert command("optimize", modern, "--signature", "serving_default", "-o", tmp_path / "out") == 0
    assert set(operators(tmp_path / "out")) <= {"Placeholder", "Const", "MatMul", "PartitionedCall", "Input"}
    assert list(gir.load(tmp_path / "out").signatures) == ["serving_default"]
    assert len(tensorflow().train.list_variables(str(tmp_path / "out/variables/variables"))) == 1  # The object graph.
    assert_serves_alike(modern, tmp_path / "out", [{"x": X}])
    with pytest.raises(gir.GirError, match="did you mean 'count'"):
        gir.optimize(gir.load(modern), signatures=["counts"])


def test_keys_name_inputs_and_outputs(modern, tmp_path):
    flags = ["--signature", "serving_default", "--outputs", "y", "--input-shape", "x=2,3"]
    assert command("optimize", modern, *flags, "-o", tmp_path / "out") == 0
    function = tensorflow().saved_model.load_v2(str(tmp_path / "out")).signatures["serving_default"]
    assert function.inputs[0].shape == [2, 3]
    assert_same([*function(x=tensorflow().constant(X)).values()], [X @ W.T @ W])


def test_tables_assets_and_partitioned_variables_of_a_classic_model_serve(classic, tmp_path):
    assert command("optimize", classic, "-o", tmp_path / "out") == 0
    assert_serves_alike(classic, tmp_path / "out", [{"words": WORDS}])
    assert_serves_alike(classic, tmp_path / "out", [{"rows": X}], "from_rows")
    assert_serves_alike(classic, tmp_path / "out", [{"words": WORDS}] * 2, "grow")
    assert command("optimize", classic, "--signature", "serving_default", "-o", tmp_path / "out") == 0
    assert not STATE & set(operators(tmp_path / "out"))
    assert_serves_alike(classic, tmp_path / "out", [{"words": WORDS}])


def test_a_signature_that_is_fed_halfway_is_cut_there_once_it_is_alone(classic, tmp_path):
    assert command("optimize", classic, "--signature", "from_rows", "-o", tmp_path / "out") == 0
    assert operators(tmp_path / "out") == {"Placeholder": 1, "Const": 1, "MatMul": 1}
    assert_serves_alike(classic, tmp_path / "out", [{"rows": X}], "from_rows")


def test_a_signature_that_a_cut_breaks_is_reported(classic, tmp_path):
    model = gir.load(classic)
    notes = gir.optimize(model, inputs=["rows:0"], outputs=["product"]).notes
    assert [note.split("'")[1] for note in notes if "dropped" in note] == ["grow"]
    assert [value.name for value in model.signatures["serving_default"].input_values.values()] == ["rows"]
    gir.save(model, tmp_path / "out")
    assert_serves_alike(classic, tmp_path / "out", [{"rows": X}], "from_rows")


@pytest.mark.parametrize("job", ["optimize", "convert"])
def test_a_graph_def_is_named_after_the_keys_and_loses_no_state(modern, tmp_path, capsys, job):
    assert command(job, modern, "-o", tmp_path / "out.pb") == 0
    notes, graph_def = capsys.readouterr().err, read_graph(tmp_path / "out.pb")
    assert all(word in notes for word in ("'init'", "'init_all_tables'", "assets", "'count/y'"))
    assert_same(run_graph(graph_def, ["y:0", "same:0"], {"x:0": X}), [X @ W.T @ W, X])
    counted = run_graph(graph_def, "count/y:0", {"x:0": X}, first=["init"], times=2)
    assert_same(counted, [X @ W.T * 11, X @ W.T * 12])
    rows = run_graph(graph_def, "embed/rows:0", {"embed/words:0": WORDS}, first=["init", "init_all_tables"])
    assert_same([rows], [W[[1, 2, 0]]])


def test_a_metagraph_gets_the_checkpoint_beside_it(modern, tmp_path, capsys):
    assert command("convert", modern, "-o", tmp_path / "out.meta") == 0
    assert command("convert", tmp_path / "out.meta", "--checkpoint", tmp_path / "out", "-o", tmp_path / "back") == 0
    assert "'words.txt'" in capsys.readouterr().err
    shutil.copytree(modern / "assets", tmp_path / "back/assets")
    assert_same(serve_v2(tmp_path / "back", [{"x": X}])[0].values(), serve_v2(modern, [{"x": X}])[0].values())
    assert_serves_alike(modern, tmp_path / "back", [{"words": WORDS}], "embed")


def test_a_serving_model_replaces_its_input_only_by_force(modern, tmp_path, capsys):
    copy = shutil.copytree(modern, tmp_path / "model")
    assert command("optimize", copy, "-o", copy) == 1
    assert "--force" in capsys.readouterr().err
    assert files_of(copy) == files_of(modern)
    assert command("convert", copy, "-o", copy) == 0
    assert command("optimize", copy, "-o", copy, "--force") == 0
    assert_serves_alike(modern, copy, [{"x": X}] * 2, "count")


def test_passes_that_leave_the_object_graph_true_keep_it(tmp_path):
    tf = tensorflow()
    module = tf.Module()
    module.w = tf.Variable(W)
    module.apply = tf.function(
        lambda x: tf.identity(x) @ module.w, input_signature=[tf.TensorSpec([2, 3])], autograph=False
    )
    tf.saved_model.experimental.save(module, str(tmp_path / "model"), signatures={})
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out") == 0
    loaded = tf.saved_model.load_v2(str(tmp_path / "out"))
    assert_same([loaded.apply(X)], [X @ W])


def test_state_that_is_no_variable_keeps_its_saver(tmp_path, capsys):
    tf = tensorflow()
    with session() as opened:
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, -1.0)
        opened.run(table.insert(["pear"], [3.0]))
        words = tf.placeholder(tf.string, [None])
        y = table.lookup(words) * variable("w", 2.0)
        save_v1(opened, tmp_path / "model", {"serving_default": ({"words": words}, {"y": y})})
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out") == 0
    assert_serves_alike(tmp_path / "model", tmp_path / "out", [{"words": WORDS}])
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out.pb") == 1
    assert "GraphDef cannot hold" in capsys.readouterr().err


def test_other_metagraphs_keep_their_variables(tmp_path):
    tf = tensorflow()
    with session() as opened:
        x = tf.placeholder(tf.float32, [2, 3])
        signatures = {"serving_default": tf.saved_model.predict_signature_def({"x": x}, {"y": x @ tf.Variable(W)})}
        opened.run(tf.global_variables_initializer())
        builder = tf.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(opened, ["train"], signatures)
        builder.add_meta_graph(["serve"], signatures)
        builder.save()
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out") == 0
    assert not STATE & set(operators(tmp_path / "out"))
    for tag in ("serve", "train"):
        assert_same([serve_v1(tmp_path / "out", [{"x": X}], tags=[tag])[0]["y"]], [X @ W])


def test_sparse_and_ragged_tensors_in_a_signature_follow_their_nodes(tmp_path):
    tf = tensorflow()
    with session() as opened:
        sparse = tf.sparse_placeholder(tf.float32, [None, 3])
        ragged = tf.RaggedTensor.from_row_splits(sparse.values * 2, tf.constant([0, 2], tf.int64), validate=False)
        save_v1(opened, tmp_path / "model", {"serving_default": ({"s": sparse}, {"r": ragged, "s": sparse})})
    model = gir.load(tmp_path / "model")
    gir.optimize(model)
    for node in model.graph:
        model.graph.rename(node, f"new/{node.name}")
    gir.save(model, tmp_path / "out")
    with session() as opened:
        signature = tf.saved_model.load(opened, ["serve"], str(tmp_path / "out")).signature_def["serving_default"]
        s, r = map(tf.saved_model.get_tensor_from_tensor_info, (signature.inputs["s"], signature.outputs["r"]))
        assert opened.run(r, {s: ([[0, 0], [0, 2]], [1, 4], [1, 3])}).to_list() == [[2, 8]]


def test_a_bare_graph_becomes_a_servable_model(tmp_path):
    def build(tf, words):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["pear"], [4.0]), -1.0)
        return table.lookup(words) * tf.Variable(2.0)

    gir.save(gir.load(tf_graph(build, words=("string", [None]))), tmp_path / "out")
    for serve in (serve_v1, serve_v2):
        assert {key: y.tolist() for key, y in serve(tmp_path / "out", [{"words": WORDS}])[0].items()} == {
            "y": [8, -2, -2]
        }


@pytest.mark.parametrize("limit", [for_loaders.MAX_CONSTANT_BYTES, 1000], ids=["constants", "variables"])
def test_an_onnx_model_becomes_a_servable_model_whatever_its_size(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(for_loaders, "MAX_CONSTANT_BYTES", limit)
    source = onnx_model("g (float[n,3] x) => (float[n,9000] y) { y = MatMul(x, w) }", w=random(3, 9000))
    gir.save(gir.load(source), tmp_path / "out")
    assert (tmp_path / "out/variables/variables.index").exists() == (limit == 1000)
    for serve in (serve_v1, serve_v2):
        assert_same([serve(tmp_path / "out", [{"x": X}])[0]["y"]], run(source, {"x": X}))
    gir.save(gir.load(source), tmp_path / "out.meta")
    with session() as opened:
        tensorflow().train.import_meta_graph(str(tmp_path / "out.meta"))
        assert_same([opened.run("y:0", {"x:0": X})], run(source, {"x": X}))


@pytest.mark.parametrize("written", [False, True])
def test_what_the_main_op_assigns_prevails_over_the_checkpoint(tmp_path, written):
    tf = tensorflow()
    with session() as opened:
        x, w = tf.placeholder(tf.float32, [2, 3]), variable("w", 5.0)
        y = x * (w.assign_add(1.0) if written else w)
        save_v1(opened, tmp_path / "model", {"serving_default": ({"x": x}, {"y": y})}, main_op=tf.group(w.assign(2.0)))
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out") == 0
    assert ("VarHandleOp" in operators(tmp_path / "out")) == written
    assert_serves_alike(tmp_path / "model", tmp_path / "out", [{"x": X}] * 2)


@pytest.mark.parametrize("job", ["freeze", "optimize"])
def test_a_variable_that_only_a_function_has_a_handle_to_keeps_its_value(tmp_path, job):
    tf = tensorflow()

    def scale(h):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="w")
        return h * tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    with session() as opened:
        variable("w", 5.0)
        x = tf.placeholder(tf.float32, [2, 3])
        y = tf.function(scale, autograph=False)(x)
        save_v1(opened, tmp_path / "model", {"serving_default": ({"x": x}, {"y": y})})
    assert command(job, tmp_path / "model", "-o", tmp_path / "out") == 0
    assert_same([serve_v1(tmp_path / "out", [{"x": X}])[0]["y"]], [5 * X])


@pytest.mark.parametrize("version", [1, 2])
def test_a_metagraph_and_its_checkpoint_become_a_saved_model_without_freezing(tmp_path, version):
    tf = tensorflow()
    with session() as opened:
        tf.matmul(tf.placeholder(tf.float32, [2, 3], "x"), variable("w", W, resource=False), name="y")
        prefix = save_checkpoint(opened, tmp_path, write_version=version)
    assert command("convert", f"{prefix}.meta", "--checkpoint", prefix, "-o", tmp_path / "out") == 0
    assert "VariableV2" in operators(tmp_path / "out")
    assert (tmp_path / "out/variables/variables.index").exists()
    for serve in (serve_v1, serve_v2):
        assert_same([serve(tmp_path / "out", [{"x": X}])[0]["y"]], [X @ W])


@pytest.mark.parametrize(("damage", "named"), [(None, "data-00000-of-00001 is missing"), (b"\7", "fails its checksum")])
def test_a_damaged_checkpoint_is_refused(modern, tmp_path, capsys, damage, named):
    shard = next(shutil.copytree(modern, tmp_path / "model").glob("variables/*.data-*"))
    shard.write_bytes(damage + shard.read_bytes()[1:]) if damage else shard.unlink()
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out") == 1
    assert named in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_equal_signatures_are_computed_once_in_a_graph_def(tmp_path):
    tf = tensorflow()
    module = tf.Module()
    module.w = tf.Variable(W)
    spec = [tf.TensorSpec([None, 3], name="x")]
    function = tf.function(lambda x: {"y": x @ module.w}, input_signature=spec, autograph=False)
    tf.saved_model.experimental.save(module, str(tmp_path / "model"), {"serve": function, "serving_default": function})
    assert command("optimize", tmp_path / "model", "-o", tmp_path / "out.pb") == 0
    assert operators(tmp_path / "out.pb")["MatMul"] == 1
    assert_same(run_graph(read_graph(tmp_path / "out.pb"), ["y:0", "serve/y:0"], {"x:0": X}), [X @ W] * 2)


@pytest.mark.parametrize("written", [False, True])
def test_a_saver_that_reshapes(tmp_path, written):
    tf = tensorflow()
    with session() as opened:
        variable("w", W.reshape(-1))
        prefix = save_checkpoint(opened, tmp_path)
    with session() as opened:
        w = variable("w", W)
        tf.matmul(tf.placeholder(tf.float32, [2, 3], "x"), w.assign_add(W) if written else w, name="y")
        tf.train.Saver(reshape=True).export_meta_graph(str(tmp_path / "new.meta"))
    assert (
        command("optimize", tmp_path / "new.meta", "--checkpoint", prefix, "--outputs", "y", "-o", tmp_path / "out")
        == 0
    )
    assert ("VarHandleOp" in operators(tmp_path / "out")) == written
    assert_same([serve_v1(tmp_path / "out", [{"x": X}])[0]["y"]], [X @ W * (1 + written)])


@pytest.mark.parametrize("job", ["optimize", "convert"])
def test_a_graph_def_is_refused_for_a_restored_table_though_there_is_no_variable(tmp_path, capsys, job):
    tf = tensorflow()
    with session() as opened:
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, -1.0)
        opened.run(table.insert(["pear"], [3.0]))
        tf.identity(table.lookup(tf.placeholder(tf.string, [None], "x")), "y")
        prefix = save_checkpoint(opened, tmp_path)
    assert command(job, f"{prefix}.meta", "--checkpoint", prefix, "-o", tmp_path / "out.pb") == 1
    assert "GraphDef cannot hold" in capsys.readouterr().err


def test_a_keras_3_layer_in_a_module_has_its_own_variables(tmp_path):
    import keras

    tf, x = tensorflow().compat.v2, random(2, 3)
    module = tf.Module()
    module.layer = keras.layers.Dense(4, bias_initializer="uniform")
    wanted = module.layer(x)
    module.serve = tf.function(lambda x: module.layer(x), [tf.TensorSpec([None, 3], name="x")], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "saved"), module.serve)
    assert_same(run(gir.to_message(gir.convert(gir.load(tmp_path / "saved"), "onnx")), {"x": x}), [wanted])
    gir.optimize(model := gir.load(tmp_path / "saved"))
    gir.save(model, tmp_path / "optimized")
    assert_same([tf.saved_model.load(str(tmp_path / "optimized")).serve(x)], [wanted])
