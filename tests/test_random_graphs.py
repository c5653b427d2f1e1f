"""A few random graphs. `scripts/try_random_graphs.py` runs as many as you like, and shrinks those that fail."""

from collections import Counter

import pytest
from random_graphs import trials

from gir.passes import registry


@pytest.mark.parametrize(("format", "count", "share"), [("onnx", 100, 0.5), ("tf", 40, 0.3)])
def test_answers_survive_optimization_and_conversion(format, count, share):
    tally = trials.Tally(Counter(), Counter())
    failures = {seed: trials.trial(format, seed, tally, ["meaning", "optimize", "convert"]) for seed in range(count)}
    assert not {seed: failure for seed, failure in failures.items() if failure}
    rules = {rule.name for rules in registry.default_rule_sets() for rule in rules.rules}
    assert len(rules & tally.fired.keys()) >= share * len(rules)
