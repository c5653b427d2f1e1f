"""ONNX's own node tests. `scripts/try_node_tests.py` also converts all of them, where this takes a sample."""

import node_tests
import pytest
from releases import needs_pinned


@pytest.mark.parametrize(
    ("check", "step", "share"),
    [("round_trip", 1, 1.0), ("fold", 1, 0.65), ("convert", 7, 0.65), ("tflite", 5, 0.65), ("opset_9", 2, 0.6)],
)
def test_each_is_right_or_declined(check, step, share):
    if check in ("fold", "convert", "tflite"):
        needs_pinned("onnx", "the tests of 1.18 give narrow floats as integers")
    cases = node_tests.cases()[::step]
    outcomes, wrong = [], {}
    for case in cases:
        try:
            outcomes.append(node_tests.CHECKS[check](case))
        except Exception as error:
            wrong[case.name] = error
    assert not wrong
    assert outcomes.count(node_tests.RIGHT) >= share * len(cases)
