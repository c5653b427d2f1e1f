"""gir also works beside older frameworks than those of the `test` extra, but they cannot referee every test."""

import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
_PINNED = {each.name: each.specifier for each in map(Requirement, _PROJECT["optional-dependencies"]["test"])}


def needs_pinned(package, since):
    """Skip the test, or the module, unless the package is the release that the `test` extra names."""
    if version(package) not in _PINNED[package]:
        pytest.skip(f"{package} {version(package)} is not the pinned referee: {since}", allow_module_level=True)
