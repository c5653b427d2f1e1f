"""What the user asked for, as passes and rules see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gir.errors import GirError, did_you_mean

DTYPES = ("float16", "bfloat16")
LAYOUTS = ("nchw", "nhwc")
FOR_LAYOUT = ("device", "layout", "inputs_as", "outputs_as")
FOR_PORTS = ("rename", "input_types", "output_types")
FOR_FILE = ("metadata", "strip_metadata")
_LISTS = ("inputs", "outputs", "signatures", "skip")
_CHOICES = {"dtype": DTYPES, **dict.fromkeys(("layout", "inputs_as", "outputs_as"), LAYOUTS)}


class Options(NamedTuple):
    """What a job is asked for. Each field is a keyword of `optimize`, and a flag of the command line."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    input_shapes: Mapping[str, Sequence[int | str]] = {}  # A string names a size that is left free.
    signatures: Sequence[str] = ()  # Those to keep; all of them if none is named.
    device: str | None = None
    layout: str | None = None
    inputs_as: str | None = None
    outputs_as: str | None = None
    dtype: str | None = None
    checkpoint: str | None = None
    fast_math: bool = False  # Allows rewrites that may change NaNs, infinities, signed zeros or more than rounding.
    freeze_defaults: bool = False
    strip_debug: bool = False
    opset: int | None = None  # The one that was asked for.
    target_format: str | None = None  # The format that the result will be saved in, if that is known.
    skip: Sequence[str] = ()  # Passes, rule sets and rules.
    set: Mapping[str, Any] = {}  # Inputs that become constants.
    sizes: Mapping[str, int | str] = {}  # By the names that the inputs' sizes have.
    rename: Mapping[str, str] = {}  # Inputs and outputs. Every other option uses the old names.
    input_types: Mapping[str, Any] = {}  # Element types, as `Type` takes them.
    output_types: Mapping[str, Any] = {}
    metadata: Mapping[str, str] = {}
    strip_metadata: bool = False
    expose_state: bool = False  # Variables that change become inputs and outputs.

    @property
    def changes_ports(self) -> bool:
        """Whether the result has other inputs or outputs, in more than their sizes and layouts."""
        return any(getattr(self, name) for name in ("inputs", "outputs", "set", "expose_state", *FOR_PORTS))

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> Options:
        for name in keywords:
            if name not in Options._fields:
                raise GirError(f"there is no option {name!r}{did_you_mean(name, Options._fields)}")
        return Options(**keywords).checked()

    def checked(self) -> Options:
        """The same in its plain form, or a refusal of what is wrong with it whatever the model."""
        plain: dict[str, Any] = {}
        for name in _LISTS:
            given = getattr(self, name) or ()
            plain[name] = (given,) if isinstance(given, str) else tuple(given)
        for name, convert in _MAPPINGS.items():
            if not isinstance(given := getattr(self, name) or {}, Mapping):
                raise GirError(f"the option {name!r} takes a dict by name, not {given!r}")
            try:
                plain[name] = {_name(key): convert(item) for key, item in given.items()}
            except GirError as error:
                raise GirError(f"{flag_of(name)}: {error}") from None
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) is not None:
                plain[name] = str(given).lower()
                if plain[name] not in choices:
                    raise GirError(f"{flag_of(name)} takes {' or '.join(choices)}, not {given!r}")
        return self._replace(**plain)

    def only(self, *names: str) -> Options:
        """These fields, and the defaults of the others."""
        return Options(**{name: getattr(self, name) for name in names})

    def without(self, *names: str) -> Options:
        return self.only(*(name for name in self._fields if name not in names))


def flag_of(option: str) -> str:
    """How the command line spells it."""
    is_repeated = option in ("input_shapes", "signatures", "sizes", "input_types", "output_types")
    return "--" + option.removesuffix("s" * is_repeated).replace("_", "-")


def _text(given: Any) -> str:
    if (text := str(given)).encode(errors="replace").decode() != text:
        raise GirError(f"{text!r} is not UTF-8")
    return text


def _name(given: Any) -> str:
    if not (given and isinstance(given, str)):
        raise GirError(f"{given!r} is not a name")
    return _text(given)


def _size(given: Any) -> int | str:
    if isinstance(given, str) and given.isidentifier():
        return given
    if not hasattr(given, "__index__") or not -1 <= given < 2**63:
        raise GirError(f"a size is a whole number, a name or -1, not {given!r}")
    return int(given)


def _dtype(given: Any) -> Any:
    from gir import dtypes  # It imports numpy, which `--help` does without.

    return dtypes.of(given)


_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "set": lambda given: given,
    "sizes": _size,
    "rename": _name,
    "input_types": _dtype,
    "output_types": _dtype,
    "metadata": _text,
}
