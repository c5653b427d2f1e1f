"""The dialects that the table of formats names. Each is imported when a model first needs it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from gir.errors import GirError
from gir.io.formats import FORMATS

if TYPE_CHECKING:
    from gir.dialects.base import Dialect


def named(name: str) -> Dialect:
    if name not in (known := dict.fromkeys(row.dialect for row in FORMATS.values())):
        raise GirError(f"there is no dialect {name!r}; use {' or '.join(map(repr, known))}")
    dialect: Dialect = getattr(importlib.import_module(f"gir.dialects.{name}.dialect"), name)
    return dialect
