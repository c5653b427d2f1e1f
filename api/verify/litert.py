"""The calls into LiteRT. Like those of `engines`, they run in a `worker`, and know models only as files."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gir.api.verify.worker import imported, refusals
from gir.ir.tensor import Array

PACKAGES = {"ai_edge_litert": "ai_edge_litert.interpreter", "tensorflow": "tensorflow.lite.python.interpreter"}


class Loading(NamedTuple):
    path: str
    places: Mapping[str, Sequence[tuple[int, int]]]  # For each input and output, the subgraphs and tensors that it is.


class Engine:
    """Optimized is with XNNPACK. Tensors go by their numbers, since they may have no names, or share them."""

    def __init__(self, loading: Loading, optimized: bool) -> None:
        module = imported(next(name for top, name in PACKAGES.items() if importlib.util.find_spec(top)))
        kernels = module.OpResolverType["AUTO" if optimized else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
        self._places = {name: dict(places) for name, places in loading.places.items()}
        with refusals():
            self._owner = module.Interpreter(loading.path, experimental_op_resolver_type=kernels)
        self._lite = self._owner._interpreter  # The public class reaches other subgraphs only by signature.

    def run(self, feeds: Mapping[str, Array], fetches: Sequence[str]) -> list[Any]:
        results: dict[str, Any] = {}
        with refusals():
            for subgraph in dict.fromkeys(min(self._places[name]) for name in fetches):
                fed = {at: x for name, x in feeds.items() if (at := self._places[name].get(subgraph)) is not None}
                for index, array in fed.items():
                    self._lite.ResizeInputTensor(index, np.array(array.shape, np.int32), False, subgraph)
                self._lite.AllocateTensors(subgraph)
                for index, array in fed.items():
                    self._lite.SetTensor(index, array, subgraph)
                self._lite.Invoke(subgraph)
                own = (name for name in fetches if subgraph in self._places[name])
                results |= {name: self._lite.GetTensor(self._places[name][subgraph], subgraph) for name in own}
            self._owner.reset_all_variables()  # Fused recurrent layers start afresh. Resource variables stay.
        return [results[name] for name in fetches]

    def shapes(self, names: Sequence[str]) -> list[None]:
        """It insists on no more than the file declares."""
        return [None for _ in names]
