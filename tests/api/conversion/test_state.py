"""Variables that change: as inputs and outputs, left out where no output depends on them, and otherwise refused."""

import numpy as np
import pytest
from referees import assert_same, random, run, runner, tensorflow, tf_config, tf_graph

import gir
from gir.cli.main import dispatch

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = [random(3, seed=seed) * sign for seed, sign in enumerate((1, -1, 1, -1, 1))]


def saved(folder, step, **first):
    """A SavedModel of `step(tf, x, *variables)`, and its answers to the calls."""
    tf = tensorflow().compat.v2
    module = tf.Module()
    module.state = [tf.Variable(value, name=name) for name, value in first.items()]
    call = tf.function(lambda x: {"y": step(tf, x, *module.state)}, autograph=False)
    tf.saved_model.save(module, str(folder), call.get_concrete_function(tf.TensorSpec([3], name="x")))
    return [call(x)["y"].numpy() for x in CALLS]


def streamed(call, report, suffix=""):
    """The answers to the calls, each of which is given the state that the one before left."""
    answers, state = [], {each.input: each.initial for each in report.state}
    for x in CALLS:
        y, *following = call({name + suffix: value for name, value in {"x": x, **state}.items()})
        state = dict(zip(state, following, strict=True))
        answers.append(y)
    return answers


def outputs_of(report, suffix=""):
    return [name + suffix for name in ("y", *(each.output for each in report.state))]


def branching(tf, x, a, c):
    before = a + 0
    tf.cond(x[0] > 0, lambda: a.assign_add(x * c), lambda: c.assign(c + a))
    return before + a * c


def looping(tf, x, a, c):
    def body(count):
        tf.cond(tf.equal(count, 1), lambda: c.assign_sub(a), lambda: a.assign(a * 0.5 + x))
        return (count + 1,)

    tf.while_loop(lambda count: (count < 3) & (c[0] < 100), body, (0,))
    return a + c


def parts(tf, x, a, c):
    a[1:].assign(x[:2] + a[:2])
    c.scatter_add(tf.IndexedSlices(x[:2], [2, 0]))
    c.scatter_nd_update([[1]], a[2:])
    return tf.gather(c, [2, 1, 0]) + a


def delayed(tf, x, a, c):
    y = a + 0
    a.assign(c)
    c.assign(x)
    return y


@pytest.mark.parametrize("step", [branching, looping, parts, delayed])
def test_resource_variables(step, tmp_path):
    wanted = saved(tmp_path / "in", step, a=random(3, seed=8), c=random(3, seed=9))
    with pytest.raises(gir.GirError, match="--expose-state turns"):
        gir.convert(gir.load(tmp_path / "in"), "onnx")
    report = gir.optimize(model := gir.load(tmp_path / "in"), expose_state=True)
    assert sorted(each[:2] for each in report.state) == [("a_in", "a_out"), ("c_in", "c_out")]
    converted = gir.convert(gir.load(tmp_path / "in"), "onnx", expose_state=True, outputs=["y"])
    assert_same(streamed(runner(gir.to_message(converted), outputs_of(report)), report), wanted)

    gir.save(model, tmp_path / "out")
    loaded = tensorflow().compat.v2.saved_model.load(str(tmp_path / "out"))
    serve = loaded.signatures["serving_default"]
    assert not loaded.variables

    def call(feeds):
        return map(serve(**{name: tensorflow().constant(x) for name, x in feeds.items()}).get, outputs_of(report))

    assert_same(streamed(call, report), wanted)


def test_a_cut_inside_a_function_keeps_its_assignments(tmp_path):
    def step(tf, x, a):
        inner = tf.add(a, x, name="inner")
        a.assign(inner * 2)
        return tf.identity(inner)

    wanted = saved(tmp_path, step, a=random(3))
    report = gir.optimize(gir.load(tmp_path), expose_state=True, outputs=["inner"])
    converted = gir.convert(gir.load(tmp_path), "onnx", expose_state=True, outputs=["inner"])
    assert_same(streamed(runner(gir.to_message(converted)), report), wanted)


def counting(tf, x, a):
    with tf.control_dependencies([tf.assign_add(a, x)]):
        return a * x


def conditional(tf, x, a):
    with tf.control_dependencies([tf.cond(x[0] > 0, lambda: tf.assign_add(a, x) * 1, lambda: x)]):
        return a + x


def repeated(tf, x, a):
    def body(count):
        with tf.control_dependencies([tf.assign_sub(a, x)]):
            return count + 1

    with tf.control_dependencies([tf.while_loop(lambda count: count < 2, body, [0])]):
        return a + x


def scattered(tf, x, a):
    return tf.scatter_update(a, [1], (a + x)[:1])


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("step", [counting, conditional, repeated, scattered])
def test_tensorflow_1(step, use_resource):
    def build(tf, x):
        return step(tf, x, tf.Variable(random(3), name="a", use_resource=use_resource))

    tf = tensorflow()
    tf.disable_control_flow_v2()
    try:
        graph = tf_graph(build, x=CALLS[0])
    finally:
        tf.enable_control_flow_v2()
    with tf.Graph().as_default(), tf.Session(config=tf_config()) as session:
        tf.import_graph_def(graph, name="")
        session.run("a/Assign")
        wanted = [session.run("y:0", {"x:0": x}).copy() for x in CALLS]
    report = gir.freeze(model := gir.load(graph), {"a": random(3)}, outputs=["y"], expose_state=True)
    assert_same(streamed(runner(gir.to_message(model), outputs_of(report)), report), wanted)
    converted = gir.to_message(gir.convert(gir.load(graph), "onnx", outputs=["y"], expose_state=True))
    assert_same(streamed(runner(converted, outputs_of(report, ":0")), report, ":0"), wanted)


def test_state_that_no_output_reads(tmp_path):
    def step(tf, x, calls, scratch):
        def body(count, y):
            calls.assign_add(1)
            return count + 1, y * 2

        scratch.assign(x + 1)
        return tf.while_loop(lambda count, y: count < 2, body, (0, scratch + 0))[1]

    wanted = saved(tmp_path, step, calls=0, scratch=random(3))
    converted = gir.convert(gir.load(tmp_path), "onnx")
    assert [value.name for value in converted.graph.inputs] == ["x"]
    assert_same([run(gir.to_message(converted), {"x": x})[0] for x in CALLS], wanted)
    gir.optimize(model := gir.load(tmp_path))
    assert model.operator_counts()["AssignAddVariableOp"]


def test_a_write_that_is_not_modelled_is_refused(tmp_path):
    def step(tf, x, a):
        tf.raw_ops.ResourceApplyGradientDescent(var=a.handle, alpha=0.5, delta=x)
        return a + x

    saved(tmp_path, step, a=random(3))
    with pytest.raises(gir.GirError, match="ResourceApplyGradientDescent"):
        gir.convert(gir.load(tmp_path), "onnx", expose_state=True)


def test_stateful_keras_layer_from_the_command_line(tmp_path, capsys):
    import keras

    layer = keras.layers.LSTM(2, stateful=True)
    layer(random(1, 2, 3))

    def step(tf, x, *weights):
        return layer(tf.reshape(x, [1, 1, 3]))

    tf = tensorflow().compat.v2
    module = tf.Module()
    module.held = [variable.value for variable in (*layer.variables, *layer.states)]
    call = tf.function(lambda x: {"y": step(tf, x)}, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "in"), call.get_concrete_function(tf.TensorSpec([3], name="x")))
    out, first = tmp_path / "out.onnx", tmp_path / "first.npz"
    assert not dispatch(
        ["convert", str(tmp_path / "in"), "-o", str(out), "--expose-state", "--initial-state", str(first)]
    )
    assert "_out" in "".join(capsys.readouterr())
    model, state = gir.load(out), dict(np.load(first))
    assert model.operator_counts()["LSTM"] == 1
    step_once = runner(gir.to_message(model), ["y", *(name.removesuffix("in") + "out" for name in state)])
    for x in CALLS:
        y, *following = step_once({"x": x, **state})
        state = dict(zip(state, following, strict=True))
        assert_same([y], [call(x)["y"].numpy()])
