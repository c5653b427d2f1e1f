"""A few random graphs. `scripts/try_random_graphs.py` runs as many as you like, and shrinks those that fail."""

from collections import Counter

import pytest
from random_graphs import trials
from referees import check_optimize, onnx_model, random
from releases import needs_pinned

from gir.passes.manager import registry


@pytest.mark.parametrize(("format", "count", "share"), [("onnx", 100, 0.5), ("tf", 40, 0.3)])
def test_answers_survive_optimization_and_conversion(format, count, share):
    if format == "onnx":
        needs_pinned("onnx", "1.18 lacks opset 24")
        needs_pinned("tensorflow", "the Grappler of 2.18 changes the answers of a converted graph")
    tally = trials.Tally(Counter(), Counter())
    failures = {seed: trials.trial(format, seed, tally, ["meaning", "optimize", "convert"]) for seed in range(count)}
    assert not {seed: failure for seed, failure in failures.items() if failure}
    rules = {rule.name for rules in registry.default_rule_sets() for rule in rules.rules}
    assert len(rules & tally.fired.keys()) >= share * len(rules)


@pytest.mark.parametrize(("format", "count"), [("onnx", 50), ("tf", 20)])
def test_answers_survive_the_way_through_tflite(format, count):
    tally = trials.Tally(Counter(), Counter())
    failures = {seed: trials.trial(format, seed, tally, ["tflite"]) for seed in range(count)}
    assert not {seed: failure for seed, failure in failures.items() if failure}
    assert sum(times for reason, times in tally.refused.items() if " to " in reason) <= count // 5


def test_a_source_of_sizes_that_is_refined_while_they_are_gathered():
    assert not trials.trial("tf", 3100007, trials.Tally(Counter(), Counter()), ["optimize"])


def test_a_size_that_is_refined_while_it_is_respelled():
    model = onnx_model(
        """g (float[?,k] x) => (float[?,?] y) {
        shape = Shape(x)\n columns = Gather(shape, second)\n stop = Unsqueeze(columns, front)
        part = Slice(x, one, stop, one)\n other = Neg(part)\n items = SequenceConstruct(other, part, part)
        more = SequenceInsert(items, other, back)\n most = SequenceInsert(more, other, second)
        whole = ConcatFromSequence<axis=1>(most)\n sizes = Shape(whole)\n first = Gather(sizes, zero)
        free = Unsqueeze(back, front)\n last = Unsqueeze(first, front)\n target = Concat<axis=0>(free, last)
        turned = Reshape(whole, target)\n deep = Unsqueeze(turned, one)\n y = Squeeze(deep, one) }""",
        opset=14,
        zero=0,
        front=[0],
        one=[1],
        second=1,
        back=-1,
    )
    check_optimize(model, {"x": random(3, 4)})


@pytest.mark.parametrize(("format", "seed"), [("tf", 23957), ("tf", 25476), ("tf", 25946), ("onnx", 32759)])
def test_graphs_that_were_hard_to_settle(format, seed):
    assert trials.trial(format, seed, checks=["optimize", "again"]) is None
