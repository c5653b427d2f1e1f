import json

import networkx
import node_tests
import numpy as np
import onnx
import pytest
from referees import assert_same, onnx_model, random, run, tf_graph
from releases import needs_pinned

import gir
from gir.api.partition import partition
from gir.cli.main import dispatch
from gir.passes.partition.segments import find_segments
from gir.targets import devices

AS_IT_IS = {"passes": ["extract"]}


def random_model(rng, size):
    """Sin is the operator that the device lacks."""
    lines, unread = [], set()
    for node in range(1, size + 1):
        a, b = (int(rng.integers(max(0, node - 6), node)) for _ in range(2))
        op = str(rng.choice(["Sin", "Tanh", "Sub"], p=[0.3, 0.2, 0.5]))
        lines.append(f"v{node} = Sub(v{a}, v{b})" if op == "Sub" else f"v{node} = {op}(v{a})")
        unread = unread - {a, b if op == "Sub" else a} | {node}
    outputs = ", ".join(f"float[n,3] v{node}" for node in sorted(unread))
    return onnx_model(f"g (float[n,3] v0) => ({outputs}) {{ {' '.join(lines)} }}")


def contracted(graph, groups):
    group_of = {node: index for index, group in enumerate(groups) for node in group}
    edges = ((group_of.get(tail, tail), group_of.get(head, head)) for tail, head in graph.digraph.edges)
    return networkx.DiGraph((tail, head) for tail, head in edges if tail != head)


def test_segments_of_random_graphs_are_acyclic_and_maximal():
    rng, tried = np.random.default_rng(0), 0
    for _ in range(200):
        graph = gir.load(random_model(rng, int(rng.integers(5, 40)))).graph
        found = find_segments(graph, lambda node: "no" if node.op_type == "Sin" else None, min_size=1)
        groups = [segment.nodes for segment in found.segments]
        assert {node for group in groups for node in group} == {n for n in graph if n.op_type in ("Tanh", "Sub")}
        whole = contracted(graph, groups)
        assert networkx.is_directed_acyclic_graph(whole)
        for a, b in whole.edges:
            if isinstance(a, int) and isinstance(b, int):
                others = [group for index, group in enumerate(groups) if index not in (a, b)]
                assert a < b
                assert not networkx.is_directed_acyclic_graph(contracted(graph, [groups[a] + groups[b], *others]))
                tried += 1
    assert tried > 50


def test_partitioned_random_graphs_give_the_same_answers():
    rng, feeds = np.random.default_rng(1), {"v0": random(2, 3)}
    for _ in range(20):
        message = random_model(rng, 25)
        model = gir.load(message)
        result = partition(model, deny=["Sin"], min_size=2, **AS_IT_IS)
        assert min(len(part.nodes) for part in result.segments) >= 2
        onnx.checker.check_model(gir.to_message(model), full_check=True)
        assert_same(run(gir.to_message(model), feeds), run(message, feeds))


def annotated(message, stage_of):
    model = gir.load(message)
    networkx.set_node_attributes(model.graph.digraph, {node: stage_of(node.title) for node in model.graph}, "stage")
    return model


def test_segments_by_random_annotations_agree_and_give_the_same_answers():
    rng, feeds = np.random.default_rng(2), {"v0": random(2, 3)}
    for _ in range(40):
        message = random_model(rng, 25)
        stages = {f"v{index}": [0, "a", (1, 2), index // 4, index // 4, None][rng.integers(6)] for index in range(26)}
        model = annotated(message, stages.get)
        result = partition(model, by="stage", **AS_IT_IS)
        inside = {name: part.annotation for part in result.segments for name in part.nodes}
        assert inside == {name: stage for name, stage in stages.items() if stage is not None and name != "v0"}
        assert {row.reason for row in result.left_out} <= {"it has no annotation 'stage'"}
        assert_same(run(gir.to_message(model), feeds), run(message, feeds))


def test_a_value_gives_one_segment_unless_a_path_leaves_it_and_comes_back():
    message = onnx_model("""g (double[2] x) => (double[2] b, double[2] d, double[2] e) {
        a = Sin(x) b = Cos(a) c = Tanh(x) d = Neg(c) e = Abs(x) }""")

    def segments(**stages):
        return [part.nodes for part in partition(annotated(message, stages.get), by="stage", **AS_IT_IS).segments]

    assert segments(a=0, b=1, c=0, d=1, e=1) == [["a", "c"], ["b", "d", "e"]]
    assert segments(a=0, b=1, c=1, d=0) == [["a"], ["b"], ["c"], ["d"]]
    assert not partition(annotated(message, lambda name: 0), "tensorrt", by="stage").segments
    model = annotated(message, lambda name: name in "ab")
    gir.optimize(model, passes="partition(by=stage)")
    assert len(model.functions) == 2


def test_the_command_partitions_by_annotations_from_a_file(tmp_path):
    message, feeds = tf_graph(network, x=("float32", [None, 6, 7, 3])), {"x": random(2, 6, 7, 3)}
    gir.save(gir.load(message), tmp_path / "in.pb")
    (tmp_path / "stages.json").write_text('{"*": "head", "Conv2D": "body", "add": "body", "Relu": "body"}')
    command = f"partition {tmp_path}/in.pb -o {tmp_path}/out.pb --segments {tmp_path}/parts --outputs y,y_1 --by stage"
    assert dispatch(command.split()) == 1
    assert dispatch([*command.split(), "--annotations", f"{tmp_path}/stages.json"]) == 0
    result = gir.to_message(gir.load(tmp_path / "out.pb"))
    assert_same(run(result, feeds, ["y", "y_1"]), run(message, feeds), 1e-4)
    manifest = check_one_after_another(tmp_path / "parts", result, feeds)
    assert [entry["annotation"] for entry in manifest["segments"]] == ["body", "head"]


def test_an_annotation_that_cannot_choose_segments_is_refused_before_any_change():
    model = annotated(random_model(np.random.default_rng(0), 3), lambda name: {"a": 1})
    for key, said in (("stag", "did you mean 'stage'"), ("stage", "of 'v0' must be a number")):
        with pytest.raises(gir.GirError, match=said):
            partition(model, by=key)
    assert not model.edited


def network(tf, x, odd_one="log1p"):
    x = tf.nn.relu(tf.nn.conv2d(x, random(3, 3, 3, 64), 1, "SAME") + random(64))
    early = tf.reduce_mean(x, [1, 2])
    odd = getattr(tf.math, odd_one)(tf.abs(early) + 1)
    return tf.nn.softmax(tf.matmul(tf.tanh(odd) + early, random(64, 5) / 50)), early


def check_one_after_another(folder, partitioned, feeds):
    """Each file gives what the partitioned model has at its outputs, from what that has at its inputs."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for entry in manifest["segments"]:
        wanted = [port["tensor"] for port in entry["inputs"] + entry["outputs"] if port["tensor"] not in feeds]
        model = gir.load(partitioned)
        gir.optimize(model, outputs=wanted, passes=[])
        tensors = feeds | dict(zip(wanted, run(gir.to_message(model), feeds, wanted), strict=True))
        own = onnx.load(folder / entry["file"])
        onnx.checker.check_model(own, full_check=True)
        given = {port["name"]: tensors[port["tensor"]] for port in entry["inputs"]}
        got = run(own, given, [port["name"] for port in entry["outputs"]])
        assert_same(got, [tensors[port["tensor"]] for port in entry["outputs"]], 1e-4)
    return manifest


def test_a_tensorflow_models_segments_are_written_as_onnx(tmp_path, capsys):
    message, feeds = tf_graph(network, x=("float32", [None, 6, 7, 3])), {"x": random(2, 6, 7, 3)}
    gir.save(gir.load(message), tmp_path / "in.pb")
    command = ["partition", f"{tmp_path}/in.pb", "-o", f"{tmp_path}/out.pb", "--segments", f"{tmp_path}/parts"]
    assert dispatch([*command, "--outputs", "y,y_1"]) == 0
    assert "1 x Log1p: tensorrt does not support the operator" in capsys.readouterr().out
    result = gir.to_message(gir.load(tmp_path / "out.pb"))
    assert [function.signature.name for function in result.library.function] == ["segment_0", "segment_1"]
    assert_same(run(result, feeds, ["y", "y_1"]), run(message, feeds), 1e-4)
    manifest = check_one_after_another(tmp_path / "parts", result, feeds)
    assert manifest["segments"][0]["inputs"][0]["shape"] == [None, 6, 7, 3]


def test_what_onnx_cannot_express_is_left_out_of_exported_segments():
    model = gir.load(tf_graph(lambda tf, x: network(tf, x, "lgamma"), x=("float32", [None, 6, 7, 3])))
    result = partition(model, supports=lambda node: True, export=True, outputs=["y"])
    assert [(row.op_type, row.reason.partition(":")[0]) for row in result.left_out] == [
        ("Lgamma", "it cannot be written as ONNX")
    ]


def test_an_onnx_models_segments_hold_their_weights_and_the_model_stores_them_once(tmp_path):
    text = """g (float[n,64] x) => (float[n,64] y) {
        a = MatMul(x, w) b = Tanh(a) c = Sin(b) d = MatMul(c, w) e = Tanh(d) y = Mul(e, b) }"""
    message, feeds = onnx_model(text, opset=13, w=random(64, 64) / 8), {"x": random(2, 64)}
    model = gir.load(message)
    partition(model, deny=["c"], min_size=2, export=True).save(tmp_path)
    result = gir.to_message(model)
    assert result.ByteSize() < 1.1 * message.ByteSize()
    assert_same(run(result, feeds), run(message, feeds))
    manifest = check_one_after_another(tmp_path, result, feeds)
    assert [[port["tensor"] for port in entry["inputs"]] for entry in manifest["segments"]] == [["x"], ["c", "b"]]


def test_an_old_opset_keeps_its_integer_constants_outside():
    text = "g (float[2,3] x) => (float[6] y) { a = Tanh(x) b = Reshape(a, shape) y = Neg(b) }"
    message, feeds = onnx_model(text, opset=7, shape=[6]), {"x": random(2, 3)}
    model = gir.load(message)
    assert len(partition(model, **AS_IT_IS).segments) == 1
    assert_same(run(gir.to_message(model), feeds), run(message, feeds))


def test_each_node_left_out_has_a_reason():
    def build(tf, x):
        with tf.device("/cpu:0"):
            x = tf.exp(x, name="placed")
        x = tf.cast(tf.tanh(x, name="alone"), "float64", name="wide")
        return tf.sin(tf.cast(x, "float32") + tf.random.normal([3]), name="denied")

    result = partition(gir.load(tf_graph(build, x=random(3))), deny=["denied"], outputs=["y"], **AS_IT_IS)
    reasons = {row.node: row.reason for row in result.left_out}
    assert reasons["placed"] == "it is placed on /device:CPU:0"
    assert reasons["alone"] == "its segment would have fewer than 3 nodes"
    assert reasons["wide"] == "tensorrt does not support float64"
    assert reasons["denied"] == "it is on the denylist"
    assert reasons["random_normal/RandomStandardNormal"] == "it may have state or effects"


def test_segments_do_not_span_devices_and_only_the_largest_are_kept():
    def build(tf, x):
        for index, count in enumerate((3, 4)):
            with tf.device(f"/gpu:{index}"):
                for _ in range(count):
                    x = tf.tanh(x)
        return x

    message = tf_graph(build, x=random(3))
    assert [len(part.nodes) for part in partition(gir.load(message), **AS_IT_IS).segments] == [3, 4]
    assert [len(part.nodes) for part in partition(gir.load(message), max_segments=1, **AS_IT_IS).segments] == [4]


def test_tf1_branches_loops_and_control_edges_still_run():
    def build(tf, x, flag):
        tf.disable_control_flow_v2()
        try:
            outer = tf.tanh(tf.exp(x) * 0.1)
            with tf.control_dependencies([tf.print(outer, output_stream="file:///dev/null")]):
                later = tf.cos(tf.cos(outer) + 1)
            chosen = tf.cond(flag, lambda: tf.sin(outer + x) * 2, lambda: tf.cos(outer) - 1)
            looped = tf.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, tf.tanh(v * 2 + later)), [0, chosen])[1]
            return looped, outer
        finally:
            tf.enable_control_flow_v2()

    message = tf_graph(build, x=random(3), flag=np.array(True))
    model = gir.load(message)
    assert len(partition(model, min_size=2, outputs=["y", "y_1"], **AS_IT_IS).segments) >= 4
    for flag in (True, False):
        feeds = {"x": random(3), "flag": np.array(flag)}
        assert_same(run(gir.to_message(model), feeds, ["y", "y_1"]), run(message, feeds))


def test_a_misspelled_denial_is_refused():
    with pytest.raises(gir.GirError, match="did you mean 'Softmax'"):
        partition(gir.load(random_model(np.random.default_rng(0), 3)), deny=["Sofmax"])


@pytest.mark.parametrize(
    ("supported", "op_types"),
    [
        (True, "LSTM GRU RNN GridSample RoiAlign NonMaxSuppression STFT RotaryEmbedding TensorScatter DeformConv"),
        (False, "Swish Log1p BitwiseAnd Compress ConvInteger DFT Det DynamicQuantizeLinear QLinearConv Unique"),
    ],
)
def test_the_tensorrt_profile_follows_the_parsers_table(supported, op_types):
    needs_pinned("onnx", "1.18 has no node tests of the newest operators")
    listed = devices.load("tensorrt").operators
    cases = [case for case in node_tests.cases() if len(case.model.graph.node) == 1]
    for op_type in op_types.split():
        models = [gir.load(case.model) for case in cases if case.model.graph.node[0].op_type == op_type]
        nodes = [node for model in models for node in model.nodes() if node.op_type == op_type]
        assert {devices.lists(listed, node) for node in nodes} == {supported}, op_type
