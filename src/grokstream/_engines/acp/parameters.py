"""The signature of a callable as a JSON Schema, and JSON arguments as Python arguments."""

import contextlib
import functools
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any
lazy import inspect
lazy from annotationlib import Format

import msgspec

from ..._protocol.type_adapter import (
    create_json_schema_adapter,
    create_type_adapter,
    is_pydantic_field,
)


class Parameters:
    """The parameters that the model fills in. Raises `TypeError` for an unsupported signature.

    Each parameter has its own type adapter, so one can be a Struct and another a pydantic model.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        namespace = _get_namespace(function)
        self._parameters: dict[str, _Parameter] = {}
        for parameter in _list_unbound_parameters(function):
            try:
                self._parameters[parameter.name] = _Parameter(parameter, namespace)
            except (TypeError, NameError, AttributeError, SyntaxError) as error:
                message = f"its parameter `{parameter.name}` is unsupported: {error}"
                raise TypeError(message) from None
        self.json_schema: dict[str, Any] = {
            "type": "object",
            "properties": {name: p.json_schema for name, p in self._parameters.items()},
            "required": [name for name, p in self._parameters.items() if p.is_required],
            "additionalProperties": False,
        }
        if definitions := {
            f"{name}.{key}": definition
            for name, parameter in self._parameters.items()
            for key, definition in parameter.definitions.items()
        }:
            self.json_schema["$defs"] = definitions
        self._json_adapter = create_json_schema_adapter(self.json_schema)

    def bind(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the validated `args` and `kwargs` of a call, or raise `ValueError`."""
        args, kwargs = [], {}
        for name, parameter in self._parameters.items():
            if name in arguments:
                try:
                    value = parameter.validate(msgspec.json.encode(arguments[name]))
                except ValueError as error:
                    raise ValueError(f"The argument `{name}` is invalid: {error}") from None
            elif parameter.is_required:
                raise ValueError(f"The required argument `{name}` is missing")
            elif is_pydantic_field(parameter.default):
                value = parameter.default.get_default(call_default_factory=True)
            else:
                value = parameter.default
            if parameter.is_positional_only:
                args.append(value)
            elif name in arguments or value is not parameter.default:
                kwargs[name] = value
        # This rejects unknown arguments, and the "3" that pydantic accepts for an int.
        self._json_adapter.validate(msgspec.json.encode(arguments))
        return args, kwargs


class _Parameter:
    def __init__(self, parameter: inspect.Parameter, namespace: dict[str, Any]) -> None:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError("it is variadic. A decorator needs `functools.wraps`")
        if parameter.annotation is parameter.empty:
            raise TypeError("it has no type annotation")
        # One annotation at a time: another may name a type imported under TYPE_CHECKING.
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        annotation = typing.get_type_hints(holder, namespace, include_extras=True)["value"]
        self.default = parameter.default
        self.is_positional_only = parameter.kind is parameter.POSITIONAL_ONLY
        self.is_required = self.default is parameter.empty
        if is_pydantic_field(self.default):
            annotation = Annotated[annotation, self.default]
            self.is_required = self.default.is_required()
        json_schema, self.validate = create_type_adapter(annotation, f"{parameter.name}.")
        self.json_schema = dict(json_schema)
        self.definitions: dict[str, Any] = self.json_schema.pop("$defs", {})
        for item in getattr(annotation, "__metadata__", ()):
            if isinstance(item, str):
                self.json_schema["description"] = item
        with contextlib.suppress(TypeError, ValueError):  # no default, or none that is JSON
            default = msgspec.json.decode(msgspec.json.encode(self.default))
            if default is not None:  # `null` would be invalid for `int = None` and `float = inf`
                self.json_schema["default"] = default


def unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the callable inside any number of `functools.partial` objects."""
    return unwrap_partial(function.func) if isinstance(function, functools.partial) else function


def _list_unbound_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Omit the keywords that a partial binds, so that the model cannot override a `user_id`."""
    bound_names: set[str] = set()

    def flatten_partial(outer: Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(outer, functools.partial):
            return outer
        # A copy has no `__wrapped__` from `update_wrapper`, which would hide the bound arguments.
        return functools.partial(flatten_partial(outer.func), *outer.args, **outer.keywords)

    function = flatten_partial(function)
    wrapped = inspect.unwrap(function, stop=lambda f: isinstance(f, functools.partial))
    if isinstance(wrapped, functools.partial):
        bound_names.update(wrapped.keywords)
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return [p for name, p in signature.parameters.items() if name not in bound_names]


def _get_namespace(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the globals in which the string annotations of `function` are evaluated."""
    target = inspect.unwrap(unwrap_partial(function))
    module = sys.modules.get(getattr(target, "__module__", ""))
    return getattr(target, "__globals__", getattr(module, "__dict__", {}))
