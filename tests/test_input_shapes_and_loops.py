"""Fixing an input's shape leaves a Loop that still runs."""

import numpy as np
from referees import check_optimize, onnx_model, random
from test_loop_round_trips import GATHERING


def test_a_loop_keeps_the_shapes_of_its_counter_and_condition():
    feeds = {"x": random(2, 4), "count": np.array(3)}
    assert "Loop" in check_optimize(onnx_model(GATHERING), feeds, input_shapes={"x": [2, 4]})
