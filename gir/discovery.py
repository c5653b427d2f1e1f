"""Importing every module of a package, so that adding a file is all it takes to register what it holds."""

import importlib
import os
from functools import cache


@cache
def import_modules(package: str) -> None:
    folder = importlib.import_module(package).__path__[0]
    for file in sorted(os.listdir(folder)):
        if file.endswith(".py") and not file.startswith("_"):
            importlib.import_module(f"{package}.{file.removesuffix('.py')}")
