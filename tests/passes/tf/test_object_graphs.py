"""The ways to call a TensorFlow 2 SavedModel, and its state, after `optimize`."""

import numpy as np
import pytest
from referees import assert_same, random, tensorflow
from releases import needs_pinned
from training import STATE, command, operators, read_graph, run_graph, serve_v1, serve_v2

import gir
from gir.passes.tf.packaging import for_loaders

X, W = random(2, 64), random(64, 64) / 8
WORDS = np.array([b"pear", b"stone", b"apple"], object)
_LOADED = []  # A function does not keep its model's variables alive.


@pytest.fixture
def tf():
    return tensorflow().compat.v2


@pytest.fixture(autouse=True)
def forget_loaded():
    yield
    _LOADED.clear()


def function(body, *specs, **options):
    tf = tensorflow()
    return tf.function(body, input_signature=specs or [tf.TensorSpec([None, 64], name="x")], autograph=False, **options)


def saved(module, folder, signatures=None, **options):
    tf = tensorflow().compat.v2
    tf.saved_model.save(module, str(folder / "model"), signatures, tf.saved_model.SaveOptions(**options))
    return folder / "model"


def optimized(source, *flags, job="optimize", name="out"):
    assert command(job, source, "-o", source.parent / name, *flags) == 0
    return source.parent / name


def load(folder):
    _LOADED.append(tensorflow().saved_model.load_v2(str(folder)))
    return _LOADED[-1]


def assert_alike(original, result, use):
    """`use` calls a loaded model. It gives the same for both, and for the result once TensorFlow has saved it again."""
    tf = tensorflow().compat.v2
    loaded = load(result)
    tf.saved_model.save(loaded, f"{result}_again", loaded.signatures)
    wanted = use(load(original))
    for got in (use(loaded), use(load(f"{result}_again"))):
        tf.nest.assert_same_structure(got, wanted, expand_composites=True)
        assert_same(*(tf.nest.flatten(side, expand_composites=True) for side in (got, wanted)))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A Keras 3 export, which has the function `serve` and two signatures."""
    tensorflow()
    import keras

    layers = [keras.layers.Dense(256), keras.layers.BatchNormalization(), keras.layers.Activation("gelu")]
    model = keras.Sequential([keras.Input((64,), name="x"), *layers, keras.layers.Dense(3)])
    model.set_weights([np.abs(random(*weight.shape)) / 8 for weight in model.get_weights()])
    folder = tmp_path_factory.mktemp("keras") / "model"
    model.export(str(folder), verbose=False)
    return folder


@pytest.mark.parametrize("job", ["optimize", "freeze"])
def test_every_way_to_call_a_keras_export(exported, job):
    import keras

    result = optimized(exported, job=job, name=job)
    assert not STATE & set(operators(result))
    assert_alike(exported, result, lambda m: [m.serve(X), *(m.signatures[key](x=X) for key in sorted(m.signatures))])
    assert_same([keras.layers.TFSMLayer(str(result))(X)], [load(exported).serve(X)])
    for key in ("serve", "serving_default"):
        assert_same(serve_v1(result, [{"x": X}], key)[0].values(), [load(exported).serve(X)])


def test_two_signatures_are_computed_and_stored_once(exported):
    result = optimized(exported)
    assert operators(result)["MatMul"] == 2
    assert size_of(result) < 1.25 * 4 * (64 * 256 + 256 * 3)
    assert gir.cost(gir.load(exported)).total.flops == gir.cost(gir.load(exported), signatures=["serve"]).total.flops


def test_signatures_keep_the_names_of_their_tensors(exported):
    def names(folder):
        sides = {key: (*ins.values(), *outs.values()) for key, (ins, outs) in gir.load(folder).signatures.items()}
        return {key: [pin.value.name for pin in pins] for key, pins in sides.items()}

    assert names(optimized(exported)) == names(exported)


def test_one_optimize_reaches_the_fixed_point(exported):
    once = optimized(exported)
    twice = optimized(once, name="twice")
    assert operators(twice) == operators(once)
    assert_alike(exported, twice, lambda m: m.serve(X))


def test_a_chosen_signature_keeps_the_function_that_it_serves(exported):
    result = optimized(exported, "--signature", "serve", "--input-shape", "x=2,64", name="chosen")
    assert list(load(result).signatures) == ["serve"]
    assert load(result).serve.input_signature[0].shape == [2, 64]
    assert_alike(exported, result, lambda m: [m.serve(X), m.signatures["serve"](x=X)])


def test_the_fingerprint_tells_results_apart(exported, tf):
    folders = [
        exported,
        optimized(exported),
        optimized(exported, name="same"),
        optimized(exported, job="freeze", name="f"),
    ]
    prints = [tf.saved_model.experimental.read_fingerprint(str(folder)).singleprint() for folder in folders]
    assert prints[1] == prints[2] and len(set(prints)) == 3


def through_tflite(folder):
    lite = tensorflow().compat.v2.lite
    interpreter = lite.Interpreter(model_content=lite.TFLiteConverter.from_saved_model(str(folder)).convert())
    return list(interpreter.get_signature_runner()(x=X).values())


def test_the_tflite_converter_takes_the_result(exported):
    assert_same(through_tflite(optimized(exported)), [load(exported).serve(X)], 1e-4)


def test_an_optimized_model_can_be_run_and_saved_in_any_format(exported, tmp_path):
    model, wanted = gir.load(exported), [load(exported).serve(X)]
    gir.optimize(model)
    assert_same(gir.run(model, {"x": X}).values(), wanted)
    for name in ("out.onnx", "out.meta", "out.pb", "out"):
        gir.save(model, tmp_path / name)
    assert_same(gir.run(gir.load(tmp_path / "out.onnx"), {"x": X}).values(), wanted)
    assert_same([run_graph(read_graph(tmp_path / "out.pb"), "output_0:0", {"x:0": X})], wanted)
    assert_same([load(tmp_path / "out").serve(X)], wanted)


def test_constants_too_large_for_the_message_become_variables(exported, monkeypatch):
    monkeypatch.setattr(for_loaders, "MAX_CONSTANT_BYTES", 1000)
    result = optimized(exported, name="large")
    assert operators(result)["VarHandleOp"] == 1
    assert_alike(exported, result, lambda m: m.serve(X))
    assert_same(serve_v1(result, [{"x": X}])[0].values(), [load(exported).serve(X)])


@pytest.mark.parametrize("job", ["optimize", "freeze"])
def test_calls_methods_and_structures_that_no_signature_has(tf, tmp_path, job):
    module = tf.Module()
    module.inner = tf.Module()
    module.w, module.inner.v, module.total = tf.Variable(W), tf.Variable(W.T), tf.Variable(0.0)
    module.__call__ = tf.function(lambda x, twice=False: x @ module.w + (1 + twice), autograph=False)
    for twice in (False, True):
        module.__call__.get_concrete_function(tf.TensorSpec([None, 64]), twice=twice)
    module.inner.both = function(lambda x: {"same": x, "more": (x @ module.inner.v, None, tf.constant(3))})
    module.add = function(lambda x: module.total.assign_add(tf.reduce_sum(x), read_value=False) and None)
    module.read = tf.function(lambda: module.total + 0, input_signature=[], autograph=False)
    module.rows = function(lambda r: r * 2, tf.RaggedTensorSpec([None, None]))
    source = saved(module, tmp_path, function(lambda x: tf.tanh(x @ module.w)))
    result = optimized(source, job=job)

    def use(m):
        called = [m(X), m(X, twice=True), m.inner.both(X), m.rows(tf.ragged.constant([[1.0], []]))]
        return [*called, m.add(X), m.read(), m.total.numpy(), m.signatures["serving_default"](x=X)]

    assert_alike(source, result, lambda m: [part for part in tf.nest.flatten(use(m)) if part is not None])
    assert size_of(result) < 2.95 * W.nbytes  # Two matrices, and the functions.


def test_a_variable_that_a_method_writes_stays_unless_a_signature_is_chosen(tf, tmp_path, capsys):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.forget = tf.function(lambda: module.w.assign(W * 0), input_signature=[], autograph=False)
    source = saved(module, tmp_path, function(lambda x: x @ module.w))
    assert_alike(source, optimized(source), lambda m: [m.forget(), m.signatures["serving_default"](x=X)])
    assert not STATE & set(operators(optimized(source, "--signature", "serving_default")))
    assert "'forget'" in capsys.readouterr().err


def test_a_trace_for_training_does_not_keep_the_variables(tf, tmp_path, capsys):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.__call__ = tf.function(
        lambda x, training: x @ (module.w.assign(W) if training else module.w), autograph=False
    )
    for training in (False, True):
        module.__call__.get_concrete_function(tf.TensorSpec([None, 64]), training)
    source = saved(module, tmp_path, function(lambda x: module.__call__(x, False)))
    result = optimized(source)
    assert not STATE & set(operators(result))
    assert "training=True" in capsys.readouterr().err
    assert_alike(source, result, lambda m: m(X, False))


def fixed_table(tf, folder, **options):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["pear"], np.int64([3])), 1, **options)


def table_from_a_file(tf, folder, **options):
    (folder / "words.txt").write_text("apple\npear\n")
    words = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    return tf.lookup.StaticHashTable(words, 2, **options)


def mutable_table(tf, folder, **options):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 1, **options)
    table.insert(["pear"], np.int64([3]))
    return table


def dense_table(tf, folder, **options):
    table = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, 1, "", "$", initial_num_buckets=8, **options)
    table.insert(["pear"], np.int64([3]))
    return table


def with_a_table(tf, folder, table, **options):
    module = tf.Module()
    module.table, module.w = table, tf.Variable(W)
    module.embed = function(lambda x: tf.gather(module.w, table.lookup(x)), tf.TensorSpec([None], tf.string, "x"))
    return saved(module, folder, module.embed, **options)


@pytest.mark.parametrize("anonymous", [False, True], ids=["named", "anonymous"])
@pytest.mark.parametrize("make", [fixed_table, table_from_a_file, mutable_table, dense_table])
def test_tables_keep_their_contents(tf, tmp_path, make, anonymous):
    source = with_a_table(tf, tmp_path, make(tf, tmp_path, experimental_is_anonymous=anonymous))
    wanted = [load(source).embed(WORDS)]
    assert_alike(source, result := optimized(source), lambda m: m.embed(WORDS))
    assert_alike(source, optimized(result, name="twice"), lambda m: m.embed(WORDS))
    for origin in (source, tmp_path / "out_again"):
        for folder in (optimized(origin), optimized(origin, "--outputs", "output_0", name="cut")):
            for serve in (serve_v1, serve_v2):
                assert_same(serve(folder, [{"x": WORDS}])[0].values(), wanted)


@pytest.mark.parametrize("make", [mutable_table, dense_table])
def test_a_table_that_only_a_method_uses(tf, tmp_path, make):
    module = tf.Module()
    module.table, module.w = make(tf, tmp_path), tf.Variable(W)
    module.find = function(lambda x: module.table.lookup(x), tf.TensorSpec([None], tf.string))
    source = saved(module, tmp_path, function(lambda x: x @ module.w))
    assert_alike(source, optimized(source), lambda m: [m.find(WORDS), m.signatures["serving_default"](x=X)])


@pytest.mark.parametrize("flags", [(), ("--outputs", "output_0")], ids=["whole", "cut"])
@pytest.mark.parametrize("skip_saver", [False, True])
def test_a_variable_that_stays_can_be_loaded_and_saved_again(tf, tmp_path, skip_saver, flags):
    module = tf.Module()
    module.w, module.calls = tf.Variable(W), tf.Variable(10.0)
    count = function(lambda x: x @ module.w * module.calls.assign_add(1.0))
    source = saved(module, tmp_path, count, experimental_skip_saver=skip_saver)
    result = optimized(source, *flags)
    assert operators(result)["VarHandleOp"] == 1
    assert_alike(source, result, lambda m: [m.signatures["serving_default"](x=tf.constant(X)) for _ in range(2)])
    assert_same(serve_v1(result, [{"x": X}])[0].values(), [X @ W * 11])


def test_a_table_that_no_saver_restores_needs_the_object_graph(tf, tmp_path, capsys):
    source = with_a_table(tf, tmp_path, mutable_table(tf, tmp_path), experimental_skip_saver=True)
    assert_alike(source, optimized(source), lambda m: m.embed(WORDS))
    assert command("optimize", source, "-o", tmp_path / "out.pb") == 1
    assert "only the object graph restores" in capsys.readouterr().err


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("rows", [2, 200])
def test_variables_of_four_bits(tf, tmp_path, written, rows):
    numbers = np.arange(rows * 64).reshape(rows, 64) % 16 - 8
    module = tf.Module()
    module.w = tf.Variable(tf.cast(numbers.astype(np.int8), tf.dtypes.experimental.int4))
    module.apply = function(lambda x: x @ tf.transpose(tf.cast(tf.cast(module.w, tf.int8), tf.float32)))
    if written:
        module.set = function(
            lambda w: module.w.assign(w, read_value=False) and None, tf.TensorSpec(None, module.w.dtype)
        )
    source = saved(module, tmp_path, module.apply)
    for job in ("freeze", "optimize"):
        result = optimized(source, job=job)
        assert bool(STATE & set(operators(result))) == written
        assert_alike(source, result, lambda m: m.apply(X))
        assert_same(
            gir.run(gir.load(result), {"x": X}, signatures=["serving_default"]).values(), [load(source).apply(X)]
        )


def test_functions_that_differ_share_their_folded_weights(tf, tmp_path):
    module = tf.Module()
    module.w, module.scale = tf.Variable(random(64, 2048)), tf.Variable(random(2048))
    module.plain = function(lambda x: x @ module.w * module.scale)
    source = saved(module, tmp_path, function(lambda x: module.plain(tf.tanh(x))))
    result = optimized(source)
    assert "Mul" not in operators(result) and size_of(result) < 1.1 * 4 * 64 * 2048
    assert_alike(source, result, lambda m: [m.plain(X), m.signatures["serving_default"](x=X)])


def test_a_signature_keeps_its_defaults(tf, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(W)
    default = tf.constant(X)
    module.apply = function(lambda x=default: x @ module.w)
    source = saved(module, tmp_path, {"serving_default": module.apply, "other": module.apply})
    result = optimized(source)
    assert_alike(source, result, lambda m: m.apply(X))
    for key in ("serving_default", "other"):
        assert_same(serve_v1(result, [{}], key)[0].values(), [X @ W])


@pytest.mark.parametrize(
    "body",
    [
        lambda tf, x: 0.5 * x * tf.math.erfc(-x * 0.5**0.5),
        lambda tf, x: tf.clip_by_value(x, -2, 3),
        lambda tf, x: tf.math.log(1 + tf.exp(x)) + x / (1 + tf.abs(x)) + 1 / (1 + tf.exp(-x)) + tf.maximum(x, 0.1 * x),
    ],
    ids=["gelu", "clip", "activations"],
)
def test_the_tflite_converter_takes_what_it_took(tf, tmp_path, body):
    needs_pinned("tensorflow", "the converter of 2.18 refuses TensorFlow's own Gelu")
    source = saved(tf.Module(), tmp_path, function(lambda x: body(tf, x)))
    wanted, got = (through_tflite(folder) for folder in (source, optimized(source)))
    assert_same(got, wanted, 1e-4)


def test_a_method_keeps_its_checks_loops_and_order_of_writes(tf, tmp_path):
    module = tf.Module()
    module.w, module.count = tf.Variable(W), tf.Variable(1.0)

    def checked(x):
        tf.debugging.assert_positive(x[0, 0])
        return module.w * 2

    def loop(x):
        before = module.count.read_value()
        module.count.assign_add(1.0)
        step = lambda i, h: (i + 1, tf.cond(i < 1, lambda: h @ module.w, lambda: h * module.count))  # noqa: E731
        return before, tf.while_loop(lambda i, h: i < 3, step, (0, x))[1]

    module.checked, module.loop = function(checked), function(loop)
    source = saved(module, tmp_path, function(lambda x: x @ module.w))
    result = optimized(source)
    assert_alike(source, result, lambda m: [m.checked(abs(X)), m.loop(X), m.loop(X)])
    with pytest.raises(tf.errors.InvalidArgumentError):
        load(result).checked(-abs(X))


def test_an_object_graph_that_cannot_follow_the_options_goes(exported, capsys):
    result = optimized(exported, "--skip", "freeze", "--signature", "serve", "--input-shape", "x=2,64", name="skipped")
    assert "object graph is gone" in capsys.readouterr().err
    assert list(load(result).signatures) == ["serve"]
    assert_same(serve_v2(result, [{"x": X}], "serve")[0].values(), [load(exported).serve(X)])
