"""The neutral operators: what nodes mean, whatever their format.

There is one module a family, and each operator is also here by name: `from gir.ops import Mul`.
"""

from __future__ import annotations

import sys
from typing import Any

from gir.discovery import import_modules


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        import_modules(__name__)
        for module in [module for path, module in sys.modules.items() if path.startswith(f"{__name__}.")]:
            if isinstance(found := vars(module).get(name), type) and found.__module__ == module.__name__:
                return found
    raise AttributeError(f"there is no neutral operator {name!r}")
