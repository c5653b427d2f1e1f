"""What quantizing did."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gir.text import printable, size_text

_SHOWN = 12


class Quantization(NamedTuple):
    """What `quantize` did: the error of each output, the sizes, the expected speed-up, and the layers' forms."""

    errors: dict[str, float]
    budget: float | None
    measured_on: str  # Which samples, and which runtime.
    weight_bytes: tuple[int, int]  # Before and after.
    speedup: float | None  # An estimate, for inputs like the samples.
    target: str
    forms: dict[str, str]  # By layer.
    left_in_float: dict[str, str]  # By node, the reason.
    notes: list[str]

    @property
    def error(self) -> float:
        """That of the worst output."""
        return max(self.errors.values(), default=0)

    def to_json(self) -> dict[str, Any]:
        return {"error": self.error, **self._asdict()}

    def text(self, verbose: bool = False) -> str:
        return "\n".join(map(printable, self._lines(verbose)))

    def _lines(self, verbose: bool) -> Iterator[str]:
        budget = "" if self.budget is None else f" (budget {self.budget:g})"
        yield f"error     {self.error:.3g}{budget}, on {self.measured_on}"
        yield from (f"          {error:.3g} in {name}" for name, error in self.errors.items() if len(self.errors) > 1)
        before, after = self.weight_bytes
        yield f"weights   {size_text(before)} -> {size_text(after)}"
        if self.speedup is not None:
            yield f"speed-up  about {self.speedup:.1f}, expected of {self.target}"
        forms = [*self.forms.values()]
        for place, form in enumerate(sorted(dict.fromkeys(forms), key=forms.count, reverse=True)):
            yield f"{'' if place else 'layers':10}{forms.count(form)} {form}"
        shown = [*self.left_in_float.items()][: None if verbose else _SHOWN]
        yield from ["computed in float:"] * bool(shown)
        yield from (f"  {name}: {reason}" for name, reason in shown)
        if more := len(self.left_in_float) - len(shown):
            yield f"  and {more} more, which --verbose lists"

    def __str__(self) -> str:
        return "\n".join([self.text(), *self.notes])
