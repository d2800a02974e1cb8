"""Settings declared once, as dataclass fields that carry their help text and their range.

These are not pydantic models, because every start imports them. Importing pydantic and building the two largest classes
with it takes 0.10 s of CPU time, on top of the 0.23 s in which the whole command line imports (pydantic 2.14, Python
3.11, a 2.6 GHz Xeon). Only HTTP and batch bodies, which are imported on demand, use pydantic.
"""

import dataclasses
import difflib
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from pallasite.model.errors import PallasiteError


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: type  # what a command-line flag parses to
    description: str
    accepts: Callable[[Any], bool]


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole(low: int, high: float = math.inf) -> Rule:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    return Rule(int, f"a whole number {span}", lambda value: is_whole(value) and low <= value <= high)


def real(low: float, high: float, above: bool = False) -> Rule:
    span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    return Rule(float, f"a number {span}", lambda v: is_real(v) and low <= v <= high and not (above and v == low))


def one_of(*choices: str) -> Rule:
    return Rule(str, f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices)


SWITCH = Rule(bool, "True or False", lambda value: isinstance(value, bool))
TEXT = Rule(str, "a string", lambda value: isinstance(value, str))
PATH = Rule(str, "a name or a path", lambda value: isinstance(value, str | os.PathLike) and bool(os.fspath(value)))
SEED = whole(-(2**63), 2**64 - 1)


def setting(default: Any, rule: Rule, help: str, flag: bool = True) -> Any:
    """A field that is checked by `rule` and, if `flag`, appears on the command line. A default of None admits None."""
    return dataclasses.field(default=default, metadata={"rule": rule, "help": help, "flag": flag})


def nearest_name(misspelt: str, names: Iterable[str]) -> str | None:
    """As the end of an error's message."""
    nearest = difflib.get_close_matches(misspelt, sorted(names), n=1, cutoff=0.7)
    return f"did you mean {nearest[0]!r}?" if nearest else None


def check_settings(settings: Any, error: type[PallasiteError]) -> None:
    for field in dataclasses.fields(settings):
        value, rule = getattr(settings, field.name), field.metadata["rule"]
        if value is field.default:
            continue
        if not rule.accepts(value):
            raise error(f"{field.name} is {reprlib.repr(value)}, but must be {rule.description}", param=field.name)
        if is_real(value):  # NumPy's numbers would overflow, or be refused, later
            object.__setattr__(settings, field.name, rule.kind(value))
