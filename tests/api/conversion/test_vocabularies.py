"""Hash tables that are filled once convert to ONNX."""

import numpy as np
import onnx
import pytest
from referees import assert_same, run, tensorflow, tf_graph

import gir


def looked_up(tf, x, keys, values, default, fill="LookupTableImportV2"):
    keys, values = tf.constant(keys, x.dtype), tf.constant(values)
    table = tf.raw_ops.HashTableV2(key_dtype=keys.dtype, value_dtype=values.dtype, shared_name="vocabulary")
    if fill:
        getattr(tf.raw_ops, fill)(table_handle=table, keys=keys, values=values)
    return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=tf.constant(default, values.dtype))


@pytest.mark.parametrize("fill", ["LookupTableImportV2", "InitializeTableV2"])
@pytest.mark.parametrize(
    ("x", "keys", "values", "default", "wanted"),
    [
        (np.array([["é", "c"]], object), ["a", "é"], np.int64([1, 2]), 0, np.int64([[2, 0]])),
        (np.int64([[9, 4]]), [3, 9], ["a", "b"], "?", np.array([["b", "?"]], object)),
        (np.int32([[9, 4]]), [3, 9], np.int32([1, 2]), -1, np.int32([[2, -1]])),
        (np.int64([[9, 4]]), [3, 9], np.float32([1, 2]), 0.0, np.float32([[2, 0]])),
    ],
)
def test_a_vocabulary_converts(x, keys, values, default, wanted, fill):
    graph = tf_graph(lambda tf, x: looked_up(tf, x, keys, values, default, fill), x=x)
    converted = gir.to_message(gir.convert(gir.load(graph), "onnx", outputs=["y"]))
    onnx.checker.check_model(converted, full_check=True)
    (got,) = run(converted, {"x:0": x})
    assert got.dtype == wanted.dtype
    assert repr(got.tolist()) == repr(wanted.tolist())  # Which tells 0 from -0, the format's default.


def test_a_table_that_nothing_fills_is_refused():
    graph = tf_graph(lambda tf, x: looked_up(tf, x, [1], [2], 0, fill=None), x=np.int32([1]))
    with pytest.raises(gir.GirError, match="not filled"):
        gir.convert(gir.load(graph), "onnx", outputs=["y"])


def text(array):
    array = np.asarray(array)
    return np.vectorize(bytes.decode, [object])(array) if array.dtype.kind in "OS" else array


def check_saved(folder, tables, serve, *samples):
    """Save a module with these tables, and compare the converted model with what TensorFlow loads."""
    tf = tensorflow().compat.v2
    module = tf.Module()
    module.tables = tables
    spec = tf.TensorSpec([None], tf.constant(samples[0]).dtype, "x")
    module.serve = tf.function(
        lambda x: tf.nest.flatten(serve(tf, x, *tables)), input_signature=[spec], autograph=False
    )
    tf.saved_model.save(module, str(folder), module.serve)
    converted = gir.to_message(gir.convert(gir.load(folder), "onnx"))
    onnx.checker.check_model(converted, full_check=True)
    assert [value.name for value in converted.graph.input] == ["x"]
    for x in samples:
        wanted = {f"output_{place}": text(y.numpy()) for place, y in enumerate(module.serve(x))}
        assert_same(run(converted, {"x": x}, list(wanted)), wanted.values())


def from_file(path, contents, key, value, default, **options):
    tf = tensorflow()
    path.write_bytes(contents)
    return tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(path), *key, *value, **options), default)


WORDS, NUMBERED = ("string", -2), ("int64", -1)


def test_vocabulary_files_are_read_as_tensorflow_reads_them(tmp_path):
    rows = b"a,7, 1.5,x\nb c, -3 ,1e3,\r\na,7,1.5,x\n"
    files = [
        (b"a\nb c\n\xc3\xa9\n", WORDS, NUMBERED, -1, {}),
        (b"\xef\xbb\xbfa\r\nb c \r\nb\r c\r\na\r\r\n\xc3\xa9\r", WORDS, NUMBERED, -1, {"value_index_offset": 2}),
        (b"\xe9\na\x0bb\nb c\n\n\na\n", WORDS, NUMBERED, -1, {"vocab_size": 3}),
        (b"5\ta\n6\t\n", ("string", 1), ("int64", 0), -1, {"value_index_offset": 2}),
        (rows, ("string", 0), ("int32", 1), -1, {"delimiter": ",", "value_index_offset": 2}),
        (rows, ("string", 0), ("float32", 2), 0.5, {"delimiter": ","}),
        (rows, ("string", 0), ("float64", 2), 0.1, {"delimiter": ","}),
        (rows, ("string", 0), ("string", 3), "?", {"delimiter": ","}),
    ]
    tables = [from_file(tmp_path / f"{i}.txt", *file[:-1], **file[-1]) for i, file in enumerate(files)]
    tables.append(tensorflow().lookup.StaticVocabularyTable(tables[0]._initializer, 1))
    words = np.array(["a", "b c", "b c ", "é", "", "\ufeffa", "a\vb"], object)
    check_saved(tmp_path / "saved", tables, lambda tf, x, *tables: [(t.lookup(x), t.size()) for t in tables], words)


def test_tables_are_read_in_branches_and_loops(tmp_path):
    def serve(tf, x, following, names):
        def step(i, x):
            return i + 1, tf.cond(tf.reduce_sum(x) > 2, lambda: following.lookup(x), lambda: x + following.size())

        _, x = tf.while_loop(lambda i, x: i < tf.size(x), step, (0, x))
        other = tf.raw_ops.LookupTableFindV2(
            table_handle=following.resource_handle, keys=x, default_value=tf.reduce_sum(x)
        )
        return x, other, tf.cond(tf.size(x) > 1, lambda: names.lookup(x), lambda: names.lookup(x + 1))

    following = from_file(tmp_path / "following.txt", b"2\n0\n1\n", ("int64", -2), NUMBERED, 1)
    names = from_file(tmp_path / "names.txt", b"a\nb\nc\n", NUMBERED, WORDS, "?")
    check_saved(tmp_path / "saved", [following, names], serve, np.int64([0, 1, 5]), np.int64([0]), np.int64([]))


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "is missing"), (b"1\n\n2\n", "line 2 is empty"), (b"1\nb\n", "line 2 does not hold a number")],
)
def test_a_bad_vocabulary_is_named(tmp_path, contents, message):
    table = from_file(tmp_path / "ids.txt", b"1\n2\n", ("int64", -2), NUMBERED, -1)
    check_saved(tmp_path / "saved", [table], lambda tf, x, table: table.lookup(x), np.int64([2]))
    asset = tmp_path / "saved/assets/ids.txt"
    asset.unlink() if contents is None else asset.write_bytes(contents)
    with pytest.raises(gir.GirError, match=f"ids.txt.*{message}"):
        gir.convert(gir.load(tmp_path / "saved"), "onnx")


@pytest.mark.parametrize("version", ["", "V2"])
def test_a_graph_names_its_vocabulary_by_path(tmp_path, version):
    def build(tf, x):
        make, fill, find = (
            getattr(tf.raw_ops, n + version) for n in ("HashTable", "InitializeTableFromTextFile", "LookupTableFind")
        )
        filled, read = (make(key_dtype=tf.string, value_dtype=tf.int64, shared_name="ids") for _ in range(2))
        fill(table_handle=filled, filename=str(tmp_path / "ids.txt"), key_index=-2, value_index=-1)
        return find(table_handle=read, keys=tf.as_string(x), default_value=tf.constant(-1, tf.int64))

    (tmp_path / "ids.txt").write_text("7\n-12\n")
    x = np.int32([-12, 3, 7])
    (tmp_path / "apart").mkdir()
    for path in (tmp_path / "model.pb", tmp_path / "apart/model.pb"):
        path.write_bytes(tf_graph(build, x=x).SerializeToString())
    with pytest.raises(gir.GirError, match="put that file in the model's folder"):
        gir.convert(gir.load(tmp_path / "apart/model.pb"), "onnx", outputs=["y"])
    with pytest.warns(gir.Note, match="ids.txt was read"):
        converted = gir.convert(gir.load(tmp_path / "model.pb"), "onnx", outputs=["y"])
    assert_same(run(gir.to_message(converted), {"x:0": x}), [np.int64([1, -1, 0])])


@pytest.mark.parametrize("size", [0, 10_000])
def test_a_table_that_is_empty_or_computed(size):
    def build(tf, x):
        keys, table = tf.range(size), tf.raw_ops.HashTableV2(key_dtype=tf.int32, value_dtype=tf.int32)
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=keys * 2)
        return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=-1)

    x = np.int32([9_999, 10_000])
    converted = gir.to_message(gir.convert(gir.load(tf_graph(build, x=x)), "onnx", outputs=["y"]))
    assert_same(run(converted, {"x:0": x}), [np.int32([19_998 if size else -1, -1])])


def test_a_mutable_table_converts_unless_the_model_changes_it(tmp_path):
    tf = tensorflow()
    table, scale = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1), tf.compat.v2.Variable(2.0)
    table.insert(np.int64([3, 9]), [0.5, 4.0])
    x = np.int64([9, 1, 3])
    check_saved(tmp_path / "read", [table, scale], lambda tf, x, table, scale: table.lookup(x) * scale, x)
    with pytest.raises(gir.GirError, match="may change"):
        check_saved(tmp_path / "changed", [table], lambda tf, x, table: [table.remove(x), table.lookup(x)][1], x)
