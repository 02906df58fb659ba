"""Checks of single arguments. Each error names the parameter."""

import math
from collections.abc import Sequence
from typing import Any


def check_type(name: str, value: object, expected_type: Any, description: str) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"`{name}` must be {description}, not {type(value).__name__}")


def check_text(name: str, value: Any, description: str = "a str") -> None:
    check_type(name, value, str, description)
    if not value.strip():
        raise ValueError(f"`{name}` must not be empty")
    if "\0" in value:
        raise ValueError(f"`{name}` must not contain a NUL character")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_positive(name: str, value: Any, number_type: type[float]) -> None:
    """Accept `None`, or a positive and finite number of `number_type`."""
    if value is None:
        return
    description = "an int" if number_type is int else "a number"
    check_type(name, value, () if type(value) is bool else (int, number_type), description)
    if not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, not {value}")
