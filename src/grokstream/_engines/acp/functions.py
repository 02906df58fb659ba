"""A Python callable as an MCP tool: its definition, its invocation and its result."""

import contextlib
import re
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, KeysView, Mapping, ValuesView
from typing import Any
lazy import base64
lazy import inspect
lazy import logging

import anyio.lowlevel
import msgspec

from ..._protocol.tools import FUNCTION_SERVER
from ..._types.attachment import Attachment
from ..attachments import build_content_block
from ..callbacks import invoke_callback
from ..prompt import MIN_DATA_URI_LENGTH, Block, escape_data_uris
from .parameters import Parameters, unwrap_partial

MAX_RESULT_BYTES = 32 * 2**20
"""The default of `GROK_MAX_MCP_OUTPUT_BYTES`, above which the CLI truncates a result."""

_MAX_IMAGE_COUNT = 5
_MAX_IMAGE_BASE64_LENGTH = 10 * 2**20
# 1.0.5 drops a tool whose full name is over 64 characters, or has a second `__`.
_MAX_NAME_LENGTH = 64 - len(f"{FUNCTION_SERVER}__")
_NAME = re.compile(rf"(?!.*__)[A-Za-z0-9][\w-]{{0,{_MAX_NAME_LENGTH - 1}}}", re.ASCII)

# Each session creates its own tools. Weak keys let a per-request closure be collected.
_parameters_cache: weakref.WeakKeyDictionary[Any, Parameters] = weakref.WeakKeyDictionary()


class FunctionTool:
    """A typed callable, or one whose `parameters_schema` attribute is a JSON Schema dict.

    The second kind gets the model's arguments as keywords, and validates them itself.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"`functions` must contain callables, not {function!r}")
        self._function = function
        target = unwrap_partial(function)
        self.name: str = getattr(
            function, "__name__", getattr(target, "__name__", type(target).__name__)
        )
        self._parameters: Parameters | None = None
        try:
            if not _NAME.fullmatch(self.name):
                raise TypeError(
                    f"its `__name__` must have at most {_MAX_NAME_LENGTH} ASCII letters, digits, "
                    "`_` and `-`, start with a letter or digit, and have no double underscore"
                )
            json_schema = getattr(function, "parameters_schema", None)
            if json_schema is None:
                self._parameters = _get_parameters(function)
                json_schema = self._parameters.json_schema
            elif not isinstance(json_schema, dict):
                raise TypeError("its `parameters_schema` must be a JSON Schema dict")
            self.definition = {
                "name": self.name,
                "description": _get_description(function) or self.name,
                "inputSchema": {"type": "object", **json_schema},
            }
            msgspec.json.encode(self.definition)  # fail here, and not inside the connection
        except (TypeError, ValueError) as error:
            raise TypeError(f"`{self.name}` cannot be a tool: {error}") from None

    async def call(self, arguments: Any) -> dict[str, Any]:
        """Return the MCP result of a call. An exception becomes a tool error for the model."""
        try:
            if not isinstance(arguments, dict):
                raise ValueError("The arguments must be a JSON object")
            args: list[Any] = []
            if self._parameters:  # validators are user code too
                args, arguments = await invoke_callback(self._parameters.bind, arguments)
            value = await invoke_callback(self._function, *args, **arguments)
            if isinstance(value, AsyncIterator):
                value = await invoke_callback(_collect_async_items, value)
            return {"content": await invoke_callback(_build_content, value)}
        except Exception as error:
            logger = logging.getLogger("grokstream")
            logger.warning("The call to the function `%s` failed", self.name, exc_info=True)
            block = _build_text_block(f"{type(error).__name__}: {error}")
            return {"content": [block], "isError": True}


def _get_parameters(function: Callable[..., Any]) -> Parameters:
    with contextlib.suppress(KeyError, TypeError):
        return _parameters_cache[function]
    parameters = Parameters(function)
    with contextlib.suppress(TypeError):  # not hashable, or not weakly referenceable
        _parameters_cache[function] = parameters
    return parameters


def _get_description(function: Callable[..., Any]) -> str | None:
    if "__doc__" not in getattr(function, "__dict__", ()):
        function = unwrap_partial(function)
        if inspect.isfunction(method := type(function).__call__) and not inspect.isclass(function):
            function = method if method.__doc__ else function
    return inspect.getdoc(function)


class _Items(list[Any]):
    """The items of an iterator. The size limit ends one that is infinite."""

    _size = 0

    def add_item(self, item: Any) -> None:
        self._size += len(_encode_json(item)) + 1
        _check_size(self._size)
        self.append(item)


async def _collect_async_items(iterator: AsyncIterator[Any]) -> list[Any]:
    items = _Items()
    async with contextlib.AsyncExitStack() as stack:
        if inspect.isasyncgen(iterator):
            stack.push_async_callback(iterator.aclose)
        async for item in iterator:
            items.add_item(item)
            await anyio.lowlevel.checkpoint()
    return items


def _build_content(value: Any) -> list[Block]:
    if isinstance(value, Iterator):
        iterator, value = value, _Items()
        for item in iterator:
            value.add_item(item)
    is_multipart = isinstance(value, list | tuple) and any(map(_is_binary, value))
    blocks = [_build_block(part) for part in (value if is_multipart else [value])]
    if sum(block["type"] == "image" for block in blocks) > _MAX_IMAGE_COUNT:
        raise ValueError(f"The result has more than the limit of {_MAX_IMAGE_COUNT} images")
    _check_size(sum(len(block.get("text", "").encode()) + 1 for block in blocks) - 1)
    return blocks


def _is_binary(value: Any) -> bool:
    return isinstance(value, Attachment | bytes | bytearray)


def _build_block(value: Any) -> Block:
    if not _is_binary(value):
        return _build_text_block(value if isinstance(value, str) else _encode_json(value).decode())
    data = value.data if isinstance(value, Attachment) else bytes(value)
    try:
        block = build_content_block(data)
    except ValueError as error:
        raise ValueError(f"The result {error}") from None
    if block["type"] == "text":
        return _build_text_block(block["text"])
    if len(block["data"]) > _MAX_IMAGE_BASE64_LENGTH:
        raise ValueError("The result is an image over the limit of 7.5 MiB")
    if len(block["data"]) < MIN_DATA_URI_LENGTH and isinstance(data, bytes):
        # The CLI would send a small image as base64 text. Decoders ignore trailing bytes.
        block["data"] = base64.b64encode(data.ljust(MIN_DATA_URI_LENGTH, b"\0")).decode()
    return block


def _build_text_block(text: str) -> Block:
    text = text.encode(errors="backslashreplace").decode()
    return {"type": "text", "text": escape_data_uris(text)}


def _encode_json(value: Any) -> bytes:
    def convert_object(other: Any) -> Any:
        if hasattr(other, "model_dump"):
            return other.model_dump(mode="json")
        if isinstance(other, Mapping):
            return dict(other)
        if hasattr(other, "tolist"):  # the `str` of a large array omits items
            return other.tolist()
        return (
            list(other) if isinstance(other, KeysView | ValuesView | deque | range) else str(other)
        )

    return msgspec.json.encode(value, enc_hook=convert_object)


def _check_size(size: int) -> None:
    if size > MAX_RESULT_BYTES:
        raise ValueError(f"The result is over the limit of {MAX_RESULT_BYTES >> 20} MiB")
