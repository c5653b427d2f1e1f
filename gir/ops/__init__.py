"""The neutral operators: what nodes mean, whatever their format.

There is one module a family, and each operator is also here by name: `from gir.ops import Mul`.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from gir.discovery import index_of

_index = index_of(__name__)


@cache
def _by_name() -> dict[str, type]:
    _index.load_all()
    modules = [module for path, module in sys.modules.items() if path.startswith(f"{__name__}.")]
    classes = ((module, found) for module in modules for found in vars(module).values() if isinstance(found, type))
    return {found.__name__: found for module, found in classes if found.__module__ == module.__name__}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name[:1].isupper():
        _index.load("classes", name)
        listed = (getattr(sys.modules.get(home), name, None) for home in _index.homes("classes", name))
        if found := next(listed, None) or _by_name().get(name):
            globals()[name] = found
            return found
    raise AttributeError(f"there is no neutral operator {name!r}")


def __dir__() -> list[str]:
    return sorted(name for name, found in _by_name().items() if name[0] != "_" and issubclass(found, _by_name()["Op"]))
