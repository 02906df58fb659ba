"""The `schema=` of a run: a JSON Schema for the CLI, and a validator for the answer."""

from collections.abc import Mapping
from typing import Any, TypeForm

import msgspec

from .type_adapter import create_json_schema_adapter, create_type_adapter


class Schema[T = Any]:
    """A type that msgspec or pydantic can validate, or a JSON Schema.

    Raises `TypeError` for an unsupported type, and `ValueError` for an invalid JSON Schema.
    """

    def __init__(self, shape: TypeForm[T] | Mapping[str, Any]) -> None:
        self._type_adapter = None
        try:
            if isinstance(shape, str | bytes):
                raise TypeError(f"got {type(shape).__name__}")
            if isinstance(shape, Mapping):
                json_schema = dict(shape)
            else:
                self._type_adapter = create_type_adapter(shape)
                json_schema = _inline_root_reference(self._type_adapter.json_schema)
            self.text = msgspec.json.encode(json_schema).decode()
        except TypeError as error:
            raise TypeError(
                "`schema` must be a type that msgspec or pydantic can validate, or a JSON Schema "
                f"dict: {error}"
            ) from None
        self.json: dict[str, Any] = msgspec.json.decode(self.text)
        try:
            # The CLI would report an invalid schema only after the model has answered.
            self._json_adapter = create_json_schema_adapter(self.json)
        except ValueError as error:
            raise ValueError(f"`schema` is not a valid JSON Schema: {error}") from None

    def load(self, data: bytes) -> T:
        """Return the typed value, or raise `ValueError` if `data` does not match.

        Any other exception from a user's validator propagates.
        """
        value: T = (self._type_adapter or self._json_adapter).validate(data)
        if self._type_adapter:
            self._json_adapter.validate(data)  # pydantic alone accepts "3" for an int
        return value


def _inline_root_reference(json_schema: dict[str, Any]) -> dict[str, Any]:
    """Model APIs require the object itself at the root, not a reference to it."""
    if "$ref" not in json_schema:
        return json_schema
    root = dict(json_schema)
    reference, definitions = root.pop("$ref"), dict(root.pop("$defs"))
    name = reference.rpartition("/")[2]
    root = definitions[name] | root
    if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
        del definitions[name]
    return {**root, "$defs": definitions} if definitions else root
