"""Checks on public arguments. Each returns the value in a plain form, or says what to write."""

import inspect
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeVar

from anchorlens.errors import AnchorlensError

T = TypeVar("T")


def flag(given: Any, name: str) -> bool:
    """True or false. Text such as "false" would count as true, so it is refused."""
    if not isinstance(value := _plain(given), int) or value not in (0, 1):
        raise AnchorlensError(f"{name} must be True or False, not {given!r:.80}.")
    return bool(value)


def integer(given: Any, name: str, least: int | None = None) -> int:
    """One integer, of Python's, numpy's or torch's."""
    if type(value := _plain(given)) is not int:
        raise AnchorlensError(f"{name} must be an integer, not {given!r:.80}.")
    if least is not None and value < least:
        raise AnchorlensError(f"{name} must be at least {least}, not {value}.")
    return value


def integers(given: Any, name: str) -> list[int]:
    """One integer or several, as a list. The keys of a dict are not taken for them."""
    value = _plain(given)
    several = isinstance(value, Iterable) and not isinstance(value, Mapping | str | bytes)
    values = [n if type(n) is int else _plain(n) for n in value] if several else [value]
    if not all(type(n) is int for n in values):
        raise AnchorlensError(
            f"{name} must be an integer, a range or a list of integers, not {given!r:.80}."
        )
    return values


def number(given: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    """One finite number between two bounds."""
    value = _plain(given)
    if type(value) not in (int, float) or not math.isfinite(value):
        raise AnchorlensError(f"{name} must be a finite number, not {given!r:.80}.")
    if not least <= value <= most:
        bounds = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise AnchorlensError(f"{name} must be {bounds}, not {value}.")
    return float(value)


def one_of(given: T, name: str, choices: Iterable[Any]) -> T:
    """One of a few values."""
    choices = list(choices)
    if not any(isinstance(given, type(choice)) and given == choice for choice in choices):
        raise AnchorlensError(
            f"Unknown {name} {given!r:.80}. Choose from {', '.join(map(repr, choices))}."
        )
    return given


def per_row(given: Any, name: str) -> list[Any]:
    """A list with an entry for each row.

    Python would iterate over a string's letters, a table's column names, a dict's keys and a set's
    members in any order. The caller means none of those, so they are refused.
    """
    if isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names"):
        remedy = "pass one of its columns, or list(its.values())"
    elif isinstance(given, Set) and not hasattr(given, "mapping"):
        remedy = "it has no order, so make a list of it"
    elif isinstance(given, str | bytes) or not _has_entries(given):
        remedy = "put it in a list"
    else:
        return list(given)
    raise AnchorlensError(
        f"{name} is a list with an entry for each row, not a {type(given).__name__}; {remedy}."
    )


def instance(given: Any, name: str, kind: type[T], example: str) -> T:
    """An instance of a class. `example` ends the error message, and shows how to make one."""
    if isinstance(given, type) and issubclass(given, kind):
        raise AnchorlensError(
            f"{name} is the class {given.__name__} itself. Call it: {given.__name__}(...)."
        )
    if not isinstance(given, kind):
        raise AnchorlensError(f"{name} cannot be a {type(given).__name__}. {example}")
    return given


def takes(given: Any, name: str, parameters: str) -> None:
    """Check that a function can be called with these parameters, such as "logits, batch"."""
    try:
        inspect.signature(given).bind(*parameters.split(","))
    except TypeError:
        raise AnchorlensError(f"{name} must be a function of ({parameters}).") from None
    except ValueError:  # A function that is written in C has no signature to check.
        return


def check_layers(layers: int | Iterable[int] | None, n_layers: int) -> tuple[int, ...]:
    """Distinct layers in order; all of them for `None`. Negative ones count from the end."""
    if layers is None:
        return tuple(range(n_layers))
    given = integers(layers, "layers")
    if not given:
        raise AnchorlensError("No layers were given, so nothing would happen.")
    if outside := [layer for layer in given if not -n_layers <= layer < n_layers]:
        raise AnchorlensError(f"No layer {outside[0]}: this model has layers 0 to {n_layers - 1}.")
    return tuple(sorted({layer % n_layers for layer in given}))


def _has_entries(given: Any) -> bool:
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0


def _plain(value: Any) -> Any:
    """A numpy or torch value as a Python number or list."""
    return value.tolist() if hasattr(value, "tolist") else value
