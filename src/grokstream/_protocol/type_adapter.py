"""A Python type as a JSON Schema and a validator, by the library that owns the type.

msgspec and pydantic each ignore the other's constraints, so the choice depends on every type and
annotation that the type contains.
"""

import contextlib
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any
lazy import dataclasses
lazy import decimal
lazy import importlib.util
lazy import pathlib
lazy from annotationlib import Format

import msgspec
lazy import jsonschema_rs
lazy import pydantic

_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")
_PYDANTIC_ATTRIBUTES = ("__get_pydantic_core_schema__", "__pydantic_core_schema__")


class TypeAdapter(typing.NamedTuple):
    """`json_schema` is shared, and must not be mutated. `validate` raises `ValueError`."""

    json_schema: dict[str, Any]
    validate: Callable[[bytes], Any]


def create_type_adapter(annotation: Any, prefix: str = "") -> TypeAdapter:
    """Return the adapter of `annotation`, or raise `TypeError` if no library can validate it.

    Each `$ref` puts `prefix` before the key in `$defs`, for a caller that merges schemas.
    """
    try:
        hash(annotation)
    except TypeError:
        return _create_cached_adapter.__wrapped__(annotation, prefix)
    return _create_cached_adapter(annotation, prefix)


def create_json_schema_adapter(json_schema: dict[str, Any]) -> TypeAdapter:
    """Return an adapter that validates against `json_schema`, or raise `ValueError`."""
    try:
        # The CLI uses the same Rust crate, so the two agree on drafts and regular expressions.
        validator = jsonschema_rs.validator_for(json_schema, offline=True)
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(_format_error(error)) from None

    def validate(data: bytes) -> Any:
        value = _decode_json(data)
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            raise ValueError(_format_error(error)) from None
        return value

    return TypeAdapter(json_schema, validate)


@functools.lru_cache(maxsize=512)
def _create_cached_adapter(annotation: Any, prefix: str) -> TypeAdapter:
    ref_template = f"#/$defs/{prefix}{{}}"
    owned = {_get_owner(node): node for node in _walk_type(annotation, {})}
    if "msgspec" in owned and "pydantic" in owned:
        raise TypeError(
            f"it mixes msgspec's {owned['msgspec']!r} with pydantic's {owned['pydantic']!r}, and "
            "neither library validates the other's types and constraints"
        )
    if "pydantic" not in owned:
        try:
            return _create_msgspec_adapter(annotation, ref_template)
        except (TypeError, NameError) as error:
            # pydantic supports more of the standard library, such as a union of dataclasses.
            if "msgspec" in owned or not importlib.util.find_spec("pydantic"):
                raise TypeError(str(error)) from None
    elif not importlib.util.find_spec("pydantic"):
        raise TypeError(f"{owned['pydantic']!r} needs pydantic, which is not installed")
    return _create_pydantic_adapter(annotation, ref_template)


def _create_msgspec_adapter(annotation: Any, ref_template: str) -> TypeAdapter:
    def describe_path(custom_type: type) -> dict[str, Any]:
        if not issubclass(custom_type, pathlib.PurePath):
            raise TypeError(f"{custom_type!r} has no JSON representation")
        return {"type": "string", "format": "path"}

    json_schema = msgspec.json.schema(
        annotation, schema_hook=describe_path, ref_template=ref_template.format("{name}")
    )
    decoder = msgspec.json.Decoder(annotation, dec_hook=lambda path_type, value: path_type(value))
    decode = functools.partial(_decode_json, decode=decoder.decode)
    return TypeAdapter(json_schema, functools.partial(_validate_with_integers, decode))


def _create_pydantic_adapter(annotation: Any, ref_template: str) -> TypeAdapter:
    try:
        adapter = pydantic.TypeAdapter(annotation)
        json_schema = adapter.json_schema(ref_template=ref_template.format("{model}"))
    except (pydantic.PydanticUserError, NameError) as error:
        raise TypeError(str(error).partition("\n")[0].partition(". ")[0]) from None

    def validate(data: bytes) -> Any:
        return _validate_with_integers(adapter.validate_json, data)

    return TypeAdapter(json_schema, validate)


def _validate_with_integers(validate: Callable[[bytes], Any], data: bytes) -> Any:
    """Accept `3.0` for an integer, as JSON Schema does."""

    def convert_float(text: str) -> int | msgspec.Raw:
        if not float(text).is_integer():  # also false for an exponent that overflows
            return msgspec.Raw(text)
        number = decimal.Decimal(text)
        return int(number) if number == int(number) else msgspec.Raw(text)

    try:
        return validate(data)
    except ValueError:
        decoder = msgspec.json.Decoder(float_hook=convert_float)
        converted = msgspec.json.encode(_decode_json(data, decoder.decode))
        if converted == data:
            raise
    return validate(converted)


def _decode_json(data: bytes, decode: Callable[[bytes], Any] = msgspec.json.decode) -> Any:
    try:
        return decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _format_error(error: Any) -> str:
    path = "".join(f"[{key!r}]" for key in getattr(error, "instance_path", ()))
    return f"{error.message} - at `${path}`" if path else str(error.message)


def _get_owner(node: Any) -> str | None:
    """Return the only library that can validate a class or an item of `Annotated`, if any."""
    node_class = node if isinstance(node, type) else type(node)
    if node_class.__module__.partition(".")[0] in _PYDANTIC_PACKAGES or any(
        hasattr(node_class, name) for name in (*_PYDANTIC_ATTRIBUTES, "__pydantic_config__")
    ):
        return "pydantic"
    is_attrs_class = isinstance(node, type) and hasattr(node, "__attrs_attrs__")
    if is_attrs_class or issubclass(node_class, msgspec.Struct | msgspec.Meta):
        return "msgspec"
    return None


def _walk_type(node: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield `node` and every class, constraint and field specifier that it contains."""
    if id(node) in visited:
        return
    visited[id(node)] = node  # the reference keeps the id from being reused
    yield node
    for child in _list_children(node):
        yield from _walk_type(child, visited)


def _list_children(node: Any) -> list[Any]:
    if origin := typing.get_origin(node):
        return (
            [] if origin in (typing.Literal, typing.ClassVar) else [origin, *typing.get_args(node)]
        )
    if not isinstance(node, type):
        # The targets of a type alias, a NewType, a TypeVar and an InitVar.
        names = ("__value__", "__supertype__", "__bound__", "__default__", "type")
        with contextlib.suppress(NameError):
            return [getattr(node, name, None) for name in names]
        return []
    if fields := getattr(node, "__pydantic_fields__", None):
        return [item for field in fields.values() for item in (field.annotation, *field.metadata)]
    if hasattr(node, "__get_pydantic_core_schema__"):
        return []
    try:
        hints = typing.get_type_hints(node, include_extras=True, format=Format.FORWARDREF)
    except NameError as error:
        raise TypeError(f"{node!r} has an unresolved annotation: {error}") from None
    defaults = getattr(node, "__struct_defaults__", ())
    if dataclasses.is_dataclass(node):
        defaults = [field.default for field in dataclasses.fields(node)]
    specifiers = [default for default in defaults if is_pydantic_field(default)]
    # pydantic also runs a `@field_validator` of a class from the standard library.
    members = (member for base in node.__mro__ for member in vars(base).values())
    decorators = [m for m in members if _get_owner(type(m)) == "pydantic"]
    return [*hints.values(), *specifiers, *decorators]


def is_pydantic_field(value: object) -> bool:
    """Return whether `value` is the result of `pydantic.Field`, without importing pydantic."""
    return any(base.__module__ == "pydantic.fields" for base in type(value).__mro__)
