"""Changing what a model takes, gives and says about itself."""

import pickle
import re

import numpy as np
import onnx
import pytest
import training
from referees import assert_same, onnx_model, random, run, tensorflow, tf_graph
from releases import needs_pinned

import gir
from gir.cli.main import dispatch
from gir.ops import Neg

X = random(2, 3)
SECRET = "/home/someone/project"


def command(*words, status=0):
    assert dispatch(list(map(str, words))) == status


def declared(ports):
    kinds = {port.name: port.type.tensor_type for port in ports}
    return {n: (t.elem_type, [dim.dim_param or dim.dim_value for dim in t.shape.dim]) for n, t in kinds.items()}


def scaled():
    return onnx_model(
        """g (float[batch,seq] x, int64[batch,seq] ids, float gain) => (float[batch,seq] y, int64[batch,seq] z) {
            a = Mul(x, gain)  y = Tanh(a)  z = Neg(ids)
        }"""
    )


def trainable():
    def build(tf, x, is_training, keep_prob, rate):
        hidden = tf.nn.dropout(tf.nn.dropout(x @ random(3, 3), keep_prob=keep_prob), rate=rate)
        return tf.cond(is_training, lambda: hidden + tf.random.normal([3]), lambda: hidden)

    with training.old_control_flow():
        return tf_graph(build, x=X, is_training=("bool", None), keep_prob=("float32", None), rate=("float32", []))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A TensorFlow 2 SavedModel, whose front end ONNX lacks."""
    import tensorflow as tf

    class Net(tf.Module):
        def __init__(self):
            self.w = tf.Variable(random(3, 3))

        @tf.function
        def parse(self, text):
            tf.print(text, output_stream="file:///dev/null")
            return tf.strings.to_number(text, name="numbers")

        def serve(self, text, shift):
            hidden = tf.nn.relu(self.parse(text) @ self.w, name="hidden")
            return {"sum": hidden + shift, "mean": tf.reduce_mean(hidden, 1), "words": tf.strings.as_string(hidden)}

    net, folder = Net(), tmp_path_factory.mktemp("served") / "m"
    specs = tf.TensorSpec([None, 3], tf.string), tf.TensorSpec([None, 3])
    options = tf.saved_model.SaveOptions(save_debug_info=True)
    tf.saved_model.save(net, str(folder), tf.function(net.serve).get_concrete_function(*specs), options)
    return folder


def keys_of(path):
    return [sorted(side) for side in gir.load(path).signatures["serving_default"]]


# Constants


@pytest.mark.parametrize("format", ["graphdef", "onnx"])
def test_the_settings_that_summarize_suggests_fold_the_training_path_away(format):
    message = trainable()
    switches = gir.summarize(message).switches
    assert switches == {"is_training": False, "keep_prob": 1, "rate": 0}
    model = gir.convert(gir.load(message), format, set=switches, outputs=["y"])
    gir.optimize(model)
    assert model.operator_counts().keys() <= {"MatMul", "Identity"}
    port = ":0" * (format == "onnx")
    assert_same(run(gir.to_message(model), {f"x{port}": X}, [f"y{port}"]), run(message, {"x": X, **switches}), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"gian": 1}}, "did you mean 'gain'"),
        ({"set": {"ids": "0.5"}}, "to '0.5'"),
        ({"set": {"gain": "1e99"}}, "to '1e99'"),
        ({"set": {"gain": "1,2"}}, r"to a float32\[2\]"),
        ({"set": {"x": 0}}, "fix its sizes"),
        ({"set": {"gain": 1}, "inputs": ["x", "gain"]}, "both --inputs and --set"),
        ({"sizes": {"bach": 1}}, "did you mean 'batch'"),
        ({"sizes": {"batch": 1.5}}, "whole number"),
        ({"rename": {"y": "z"}}, "'z' is taken"),
        ({"rename": {"y": "w", "z": "w"}}, "'w' twice"),
        ({"set": {"gain": 2}, "rename": {"a": "w"}}, "no input or output 'a'"),
        ({"input_types": {"y": "int32"}}, "no input 'y'"),
        ({"output_types": {"y": "complex64"}}, "cannot make 'y' complex64"),
        ({"output_types": {"y": "flaot16"}}, "did you mean 'float16'"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = gir.load(scaled())
    with pytest.raises(gir.GirError, match=message):
        gir.optimize(model, **options)
    assert gir.to_message(model) == scaled()


def test_one_value_fills_an_input_whose_sizes_are_given():
    model = gir.load(scaled())
    gir.modify(model, set={"x": 1, "gain": "2"}, sizes={"batch": 2, "seq": 3})
    assert_same(run(gir.to_message(model), {"ids": X.astype(int)})[:1], [np.tanh(np.full((2, 3), 2, "f"))], 1e-6)


# Sizes, names and types


def test_a_size_is_fixed_in_every_input_and_in_sums():
    needs_pinned("onnx", "1.18 parses no quoted sizes")
    model = gir.load(
        onnx_model("""g (float[batch,past,width] k, float[batch,"past + 1"] m) => (float[batch,past,width] y) {
            y = Neg(k) }""")
    )
    gir.modify(model, sizes={"batch": 1, "past": 7})
    graph = gir.to_message(model).graph
    fixed = (1, [1, 7, "width"])
    assert declared([*graph.input, *graph.output]) == {"k": fixed, "m": (1, [1, 8]), "y": fixed}


def test_sizes_that_stay_free_are_not_taken_to_be_equal():
    model = gir.load(scaled())
    gir.modify(model, sizes={"batch": 2})
    assert model.graph.value("x").shape[1] != model.graph.value("ids").shape[1]


def test_batch_is_the_first_size_where_none_has_a_name():
    model = gir.load(tf_graph(lambda tf, x, w: x * w, x=("float32", [None, None]), w=("float32", [3])))
    gir.optimize(model, sizes={"batch": 4})
    assert [value.shape[0] for value in model.graph.inputs] == [4, 3]


def test_ports_swap_names_and_change_types():
    model = gir.load(scaled())
    types = {"input_types": {"ids": np.int32}, "output_types": {"y": "float64"}}
    gir.modify(model, rename={"y": "z", "z": "y", "ids": "tokens"}, **types)
    onnx.checker.check_model(result := gir.to_message(model), full_check=True)
    free = ["batch", "seq"]
    assert declared(result.graph.input)["tokens"] == (onnx.TensorProto.INT32, free)
    assert declared(result.graph.output) == {"z": (onnx.TensorProto.DOUBLE, free), "y": (onnx.TensorProto.INT64, free)}
    feeds, ids = {"x": X, "gain": np.array(2, "f")}, np.arange(6).reshape(2, 3)
    y, z = run(scaled(), feeds | {"ids": ids})
    assert_same(run(result, feeds | {"tokens": ids.astype(np.int32)}), [y.astype(float), z])


def test_a_model_in_half_precision_with_such_ports_has_no_casts():
    model = gir.load(onnx_model("g (float[2,3] x) => (float[2,3] y) { y = MatMul(x, w) }", w=random(3, 3)))
    gir.optimize(model, dtype="float16", input_types={"x": "float16"}, output_types={"y": "float16"})
    assert model.operator_counts() == {"MatMul": 1}


def test_one_of_several_results_gets_a_name_of_its_own():
    message = tf_graph(lambda tf, x: tf.split(x, 2, name="halves"), x=X)
    model = gir.load(message)
    gir.optimize(model, outputs=["halves:1"], rename={"halves:1": "last"}, output_types={"halves:1": "float64"})
    assert_same(run(gir.to_message(model), {"x": X}, ["last"]), [X[1:].astype(float)])


EVERYTHING = "--set gain=2 --size batch=2 --rename x=image,z=minus --input-type ids=int32 --output-type y=float16"


@pytest.mark.parametrize(("job", "output"), [("optimize", "out.onnx"), ("convert", "out.pb"), ("freeze", "out")])
def test_verify_follows_every_option(tmp_path, job, output):
    onnx.save(scaled(), source := tmp_path / "m.onnx")
    checks = ["--interpret"] * (output != "out.onnx")
    command(job, source, "-o", tmp_path / output, *EVERYTHING.split(), "--metadata", "k=v", "--verify", *checks)
    assert {port.name for port in gir.summarize(tmp_path / output).inputs} == {"image", "ids"}
    for wrong in (("gain=2", "gain=3"), ("=image", "=picture"), ("int32", "int16")):
        command("verify", source, tmp_path / output, *EVERYTHING.replace(*wrong).split(), "--interpret", status=1)


def test_a_signature_s_keys_are_renamed_and_retyped(served, tmp_path):
    flags = "--set shift=1 --size batch=2 --rename sum=total,text=digits --output-type mean=float64"
    command("convert", served, "-o", tmp_path / "out", *flags.split())
    import tensorflow as tf

    before, after = (tf.saved_model.load(str(path)) for path in (served, tmp_path / "out"))
    text = tf.strings.as_string(X)
    old = before.signatures["serving_default"](text=text, shift=tf.ones([2, 3]))
    new = after.signatures["serving_default"](digits=text)
    assert_same([new["total"].numpy(), new["mean"].numpy()], [old["sum"].numpy(), old["mean"].numpy().astype(float)])


# Cuts


def test_a_refusal_s_advice_works_inside_functions(served, tmp_path, capsys):
    command("convert", served, "-o", out := tmp_path / "out.onnx", status=1)
    refusal = capsys.readouterr().err
    cut = dict(re.findall(r"(\w+) \(node '(.*?)'", refusal))["StringToNumber"]
    command("convert", served, "-o", out, *re.findall("after them: (.*)", refusal)[0].split())
    assert {port.name for port in onnx.load(out).graph.output} == {"mean", "sum", "words"}
    command("convert", served, "-o", out, "--inputs", cut, "--outputs", "hidden", "--verify", "--interpret")
    command("convert", served, "-o", out, "--inputs", cut, "--outputs", "sum,hidden")
    graph = onnx.load(out).graph
    assert {port.name for port in graph.input} == {f"{cut}:0", "shift"}
    assert [port.name.rpartition("/")[2] for port in graph.output] == ["sum", "hidden:0"]

    command("optimize", served, "-o", tmp_path / "tail", "--inputs", "numbers")
    assert keys_of(tmp_path / "tail") == [[cut, "shift"], ["mean", "sum", "words"]]
    command("optimize", served, "-o", tmp_path / "head", "--outputs", "numbers", "--rename", "numbers=n")
    assert keys_of(tmp_path / "head") == [["text"], ["n"]]


def test_a_node_that_cannot_be_converted_is_cut_at_all_its_results():
    message = tf_graph(lambda tf, x: tf.add(*tf.unique(x, "int64", name="u")), x=("int64", [None]))
    message.node[1].attr["_kernel"].s = b"special"
    model = gir.convert(gir.load(message), "onnx", inputs=["u"], outputs=["y"])
    assert [value.name for value in model.graph.inputs] == ["u:0", "u:1"]


def test_a_cut_of_no_known_type_can_be_given_one():
    model = gir.load(onnx_model("g (float[2,3] x) => (float[2,3] y) { a = local.unknown(x)  y = Neg(a) }"))
    with pytest.raises(gir.GirError, match="declare it with --input-type"):
        gir.convert(model, "graphdef", inputs=["a"])
    result = gir.convert(model, "graphdef", inputs=["a"], input_types={"a": np.float32})
    assert_same(run(gir.to_message(result), {"a": X}), [-X])


def test_a_tensor_that_a_rule_makes_can_be_named():
    message = onnx_model(
        """g (float[2,3] x) => (float[2,3] y) { y = If(flag) <
            then_branch = a () => (float[2,3] p) { inner = Tanh(x)  p = Exp(inner) },
            else_branch = b () => (float[2,3] q) { q = Abs(x) }> }""",
        flag=True,
    )
    gir.optimize(model := gir.load(message))
    made = model.graph.value("y").node.inputs[0].name
    gir.optimize(model := gir.load(message), outputs=[made])
    assert_same(run(gir.to_message(model), {"x": X}), [np.tanh(X)], 1e-6)
    with pytest.raises(gir.GirError, match=r"'q' is inside 'y' \(If\)"):
        gir.optimize(gir.load(message), outputs=["q"])


# Files


@pytest.mark.parametrize("options", [{"strip_metadata": True}, {"passes": "obfuscate_names"}])
def test_no_path_survives_in_onnx(options):
    message = onnx_model(
        """g (float[2,3] x, bool c) => (float[2,3] y) <float[2,3] a> { a = local.f(x)  k = Constant<value = float {2}>()
            y = If(c) <then_branch = t () => (float[2,3] p) { p = MatMul(a, w) },
                       else_branch = e () => (float[2,3] q) { q = Mul(a, k) }> }
        <domain: "local", opset_import: ["": 18]> f (i) => (o) { o = Neg(i) }""",
        w=random(3, 3),
    )
    parts = [message]
    for part in parts:
        for field, held in part.ListFields():
            parts += ([held] if hasattr(held, "ListFields") else held) if field.message_type else []
        if hasattr(part, "doc_string"):
            part.doc_string = SECRET
        if hasattr(part, "metadata_props"):
            part.metadata_props.add(key="stack_trace", value=SECRET)
    model = gir.load(message)
    gir.modify(stripped := model.copy(), metadata={"k": "v"}, **options)
    assert SECRET.encode() not in gir.to_bytes(stripped) and gir.to_message(model) == message
    result, feeds = gir.to_message(stripped), {"x": X, "c": np.array(True)}
    assert {entry.key: entry.value for entry in result.metadata_props} == {"k": "v"}
    assert_same(run(result, feeds), run(message, feeds))


def test_no_path_survives_in_a_saved_model(served, tmp_path):
    def holds(folder, text):
        return any(text.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    command("convert", served, "-o", tmp_path / "plain", "--strip-metadata")
    assert holds(served, __file__) and not holds(tmp_path / "plain", __file__)

    tf, words = tensorflow(), tmp_path / "words.txt"
    words.write_text("a\nb\n")
    with training.session() as opened:
        table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1)
        y = table.lookup(x := tf.placeholder(tf.string, [None], "x"))
        tf.saved_model.simple_save(opened, str(tmp_path / "m"), {"x": x}, {"y": y}, tf.tables_initializer())
    command("convert", tmp_path / "m", "-o", out := tmp_path / "out", "--strip-metadata", "--metadata", "k=a=b")
    assert holds(tmp_path / "m", str(tmp_path)) and not holds(out, str(tmp_path))
    with training.session() as opened:
        tf.saved_model.load(opened, ["serve"], str(out))
        assert opened.run(y.name, {x.name: ["b"]}) == [1] and tf.get_collection("metadata/k") == [b"a=b"]


def test_a_graph_def_loses_its_debug_info_and_keeps_metadata_in_nodes():
    message = tf_graph(lambda tf, x: -x, x=X)
    message.debug_info.files.append(SECRET)
    message.node[1].experimental_debug_info.original_node_names.append(SECRET)
    gir.modify(model := gir.load(message), strip_metadata=True, metadata={"k": "v"})
    assert SECRET.encode() not in gir.to_bytes(model)
    assert run(gir.to_message(model), {}, ["metadata/k"]) == [b"v"]


def test_weights_move_out_and_in(tmp_path):
    message = onnx_model("g (float[2,3] x) => (float[2,6000] y) { y = MatMul(x, w) }", w=random(3, 6000))
    onnx.save(message, source := tmp_path / "m.onnx")
    command("convert", source, "-o", apart := tmp_path / "apart.onnx", "--external-data")
    assert apart.stat().st_size < 1000
    assert_same(run(onnx.load(apart), {"x": X}), run(message, {"x": X}))
    command("convert", apart, "-o", apart, "--inline-data")
    assert onnx.load(apart) == message and not (tmp_path / "apart.onnx.data").exists()
    command("convert", source, "-o", tmp_path / "served", "--external-data")
    assert gir.summarize(tmp_path / "served").variable_elements == 18000
    command("convert", source, "-o", tmp_path / "out.pb", "--external-data", status=1)


# Reports and building


def test_the_likeliest_output_comes_first():
    tf = tensorflow()
    with training.session() as opened:
        x, labels = tf.placeholder(tf.float32, [None, 3], "x"), tf.placeholder(tf.float32, [None, 3], "labels")
        hidden = x @ tf.Variable(random(3, 3))
        tf.abs(hidden, "sparsity")
        logits = tf.nn.relu(hidden) @ tf.Variable(random(3, 3))
        tf.reduce_mean(logits, name="average")
        tf.nn.softmax(logits, name="answer")
        tf.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(logits - labels)))
    assert gir.summarize(opened.graph).outputs[0].name == "answer"


def test_a_type_takes_numpy_s_types_and_names():
    kind = gir.Type(np.float32, ["batch", np.int64(3)])
    assert kind == gir.Type(gir.dtypes.float32, (gir.sizes.symbol("batch"), 3)) == gir.Type("float32", ("batch", 3))
    assert pickle.loads(pickle.dumps(kind)) == kind and gir.Type(bool, [None]).static_shape is None
    for wrong in ((len, [1]), (np.float32, "batch"), (np.float32, [1.5])):
        with pytest.raises(gir.GirError):
            gir.Type(*wrong)


@pytest.mark.parametrize("dialect", ["onnx", "tf"])
def test_a_name_that_is_taken_is_an_error(dialect):
    graph = gir.Model(dialect).graph
    with gir.Edit(graph) as b:
        b.add_output(y := b(Neg, x := b.add_input("x", gir.Type(np.float32, [2]))), "y")
    for clash in (
        lambda b: b.add_input("x", x.type),
        lambda b: b.add_output(b(Neg, y), "y"),
        lambda b: b.add_output(y, "y"),
        lambda b: b.keep(b(Neg, y), "x"),
        lambda b: b.rename(y, "x"),
        lambda b: [b.add_input("new", x.type), b.add_output(y, "new")],
    ):
        with pytest.raises(gir.GirError, match=r"taken|twice"), gir.Edit(graph) as b:
            clash(b)
        assert len(graph) == 2
    with gir.Edit(graph) as b:
        b.rename(y, "before")
        b.add_output(after := b(Neg, y), "y")
        b.add_output(x, "x")
    assert (y.name, after.name, graph.outputs[-1].value) == ("before", "y", x)
