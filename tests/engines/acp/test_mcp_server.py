import argparse
import base64
import dataclasses
import datetime
import enum
import functools
import gc
import itertools
import json
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import anyio
import msgspec
import pydantic
import pytest
from PIL import Image

import grokstream
from grokstream import ToolResult
from grokstream._engines.acp.mcp_server import FunctionServer
from grokstream.testing import Call, Reply
from tests.engines.images import create_image, decode_pixels, encode_image, list_images

if TYPE_CHECKING:
    from decimal import Decimal


class Order(msgspec.Struct):
    number: int
    state: str


class Customer(pydantic.BaseModel):
    """Create a customer."""

    age: int = pydantic.Field(le=150)
    tags: list[str] = pydantic.Field(default_factory=list)


class Color(enum.Enum):
    RED = "red"


def get_order(number: int, detail: Literal["short", "long"] = "short") -> Order:
    """Find an order by its number."""
    assert threading.current_thread() is not threading.main_thread()
    if number == 404:
        raise LookupError("no such order")
    return Order(number, detail)


async def join_words(words: list[str]) -> str:
    await anyio.sleep(0)
    return " ".join(words).upper()


def rename(function, name):
    function.__name__ = name
    return function


def create_constant(name, value):
    return rename(lambda: value, name)


@pytest.fixture
def call_functions(kit, run):
    """Runs the calls in one turn, and returns the tool results that the model gets, in order."""

    async def call_functions(functions, *calls):
        kit.add(*calls, "Done")
        await run(kit.grok(functions=functions))
        return kit.requests[-1].texts("tool")

    return call_functions


@pytest.mark.parametrize("settings", [{}, {"permissions": "full"}, {"tools": []}], ids=str)
async def test_functions_are_tools_under_any_permissions(kit, settings):
    kit.add(
        Call("search_tool", {"query": "order"}),
        Call.function("get_order", number=7),
        Call.function("join_words", words=["a", "b"]),
        Call.function("get_order", number=404),
        Call.function("get_order", number="seven"),
        "Done",
    )
    events, approvals = [], []
    functions = [get_order, join_words]
    async with kit.grok(**settings).connect(functions=functions, approve=approvals.append) as agent:
        await agent.run("Go", activity=True, on_event=events.append)
    definition, order, joined, missing, invalid = kit.requests[-1].texts("tool")
    assert "Find an order by its number." in definition
    assert '"long"' in definition
    assert order == '{"number":7,"state":"short"}'
    assert joined == "A B"
    assert "LookupError: no such order" in missing
    assert "`number` is invalid: Expected `int`" in invalid
    assert approvals == []
    results = [event for event in events if isinstance(event, ToolResult)]
    assert [result.failed for result in results] == [False, False, False, True, True]
    assert results[2].output == "A B"


async def test_resumed_session_has_the_functions(kit, run):
    kit.add("Hello", Reply(calls=[Call.function("join_words", words=["a"])]), "Done")
    snapshot = await kit.grok().capture((await kit.grok().run("Hi")).session_id)
    await run(kit.grok(functions=[join_words]), resume=snapshot)
    assert kit.requests[-1].texts("tool") == ["A"]


@dataclasses.dataclass
class Multiplier:
    factor: int

    async def __call__(self, number: int) -> int:
        """Multiply a number."""
        return self.factor * number

    def add_factor(self, number: int) -> int:
        return self.factor + number


def get_balance(user_id, currency: str) -> Decimal:
    """Get the balance."""
    return f"{user_id} {currency}"


@functools.cache
def subtract(left: "int", right: int = 1, /, *, color: "Color" = Color.RED) -> "Decimal":  # noqa: UP037
    return f"{left - right} {color.name}"


def generate_numbers(count: int):
    yield from range(count)


async def generate_words(count: int):
    for _ in range(count):
        yield "a"


def describe_types(
    path: Path, time: datetime.datetime, color: Color, customer: Customer, order: Order
):
    return " ".join(type(value).__name__ for value in (path, time, color, customer, order))


def set_score(
    score: Annotated[int, pydantic.Field(le=10)], weight: int = pydantic.Field(2, ge=1)
) -> str:
    return repr(score * weight)


def echo_arguments(**arguments):
    return arguments


echo_arguments.parameters_schema = {"type": "object", "properties": {"a-b": {"type": "integer"}}}


async def test_every_kind_of_callable_is_a_tool(call_functions):
    functions = [
        *(Multiplier(3), Multiplier(3).add_factor, functools.partial(get_balance, user_id=7)),
        *(subtract, generate_numbers, generate_words, describe_types, set_score, Customer, Order),
        *(echo_arguments, create_constant("a" * 52, None), create_constant("1-a_", "")),
    ]
    typed_arguments = {
        "path": "a",
        "time": "2027-01-01T00:00:00Z",
        "color": "red",
        "customer": {"age": 3},
        "order": {"number": 1, "state": "a"},
    }
    cases = [
        (Call.function("Multiplier", number=2), "6"),
        (Call.function("add_factor", number=2.0), "5"),
        (Call.function("get_balance", currency="EUR"), "7 EUR"),
        (Call.function("subtract", left=5), "4 RED"),
        (Call.function("generate_numbers", count=3), "[0,1,2]"),
        (Call.function("generate_words", count=2), '["a","a"]'),
        (
            Call.function("describe_types", **typed_arguments),
            "PosixPath datetime Color Customer Order",
        ),
        (Call.function("set_score", score=3.0), "6"),
        (Call.function("Customer", age=3), '{"age":3,"tags":[]}'),
        (Call.function("Order", number=1, state="a"), '{"number":1,"state":"a"}'),
        (Call.function("echo_arguments", **{"a-b": "x"}), '{"a-b":"x"}'),
        (Call.function("a" * 52), "null"),
        (Call.function("1-a_"), ""),
    ]
    results = await call_functions(functions, *(call for call, _ in cases))
    assert results == [expected for _, expected in cases]


def parse_arguments() -> None:
    argparse.ArgumentParser().parse_args(["--unknown"])


async def test_failure_is_a_logged_tool_error(call_functions, caplog):
    functions = [
        *(set_score, functools.partial(get_balance, user_id=7), parse_arguments, get_order),
        create_constant("get_large", "a" * (32 * 2**20 + 1)),
        create_constant("get_infinite", itertools.repeat("a" * 2**20)),
        create_constant("get_binary", b"\xff\0"),
        create_constant("get_images", [create_image()] * 6),
    ]
    cases = [
        (Call.function("set_score", score=99), "less than or equal to 10"),
        (Call.function("set_score", score="3"), 'not of type "integer"'),
        (Call.function("set_score", score=3, weight=0), "greater than or equal to 1"),
        (Call.function("set_score"), "`score` is missing"),
        (Call.function("get_balance", currency="EUR", user_id=8), "'user_id' was unexpected"),
        (Call.function("get_large"), "over the limit of 32 MiB"),
        (Call.function("get_infinite"), "over the limit of 32 MiB"),
        (Call.function("get_binary"), "The result is neither Unicode text"),
        (Call.function("get_images"), "limit of 5 images"),
        (Call.function("parse_arguments"), "SystemExit(2)"),
        (Call.function("get_order", number=404), "LookupError"),
    ]
    results = await call_functions(functions, *(call for call, _ in cases))
    for result, (_, expected) in zip(results, cases, strict=True):
        assert expected in result
    record = [record for record in caplog.records if record.name == "grokstream"][-1]
    assert "get_order" in record.getMessage()
    assert record.exc_info[0] is LookupError


async def test_text_result_arrives_complete(call_functions, kit):
    large = "".join(f"row {index}\n" for index in range(22_000))
    html = f'<img src="data:image/png;base64,{base64.b64encode(create_image()).decode()}">'
    values = {"large": large, "html": html, "bytes": b"text", "view": {"a": 1}.keys()}
    functions = [create_constant(name, value) for name, value in values.items()]
    results = await call_functions(functions, *map(Call.function, values))
    assert len(results[0]) == len(large)
    assert results[1].replace("\u2060", "") == html
    assert results[2:] == ["text", '["a"]']
    assert list_images(kit.requests[-1]) == []


async def test_image_result_arrives_as_an_image(call_functions, kit):
    blank = Image.new("RGB", (128, 128))
    small = [encode_image(blank, format) for format in ("PNG", "JPEG", "GIF", "WEBP")]
    png, jpeg = create_image(), create_image("JPEG")
    values = {"png": png, "jpeg": grokstream.Attachment("a.jpg", jpeg), "all": ["caption", *small]}
    functions = [create_constant(name, value) for name, value in values.items()]
    results = await call_functions(functions, *map(Call.function, values))
    received = [decode_pixels(data) for data in list_images(kit.requests[-1])]
    assert received == [decode_pixels(data) for data in (png, jpeg, *small)]
    assert results[2].startswith("caption")
    assert "base64" not in json.dumps(results)


async def test_definitions_describe_the_unbound_parameters():
    def copy_order(source: Annotated[Order, "The original"], target: Order | None = None): ...

    bound = functools.update_wrapper(functools.partial(get_balance, user_id=7), get_balance)
    server = FunctionServer([bound, Multiplier(1), functools.partial(get_order, 1), copy_order])
    response = await server.handle_request({"id": 1, "method": "tools/list"})
    balance, multiplier, order, copy = response["result"]["tools"]
    assert list(balance["inputSchema"]["properties"]) == ["currency"]
    assert balance["description"] == "Get the balance."
    assert multiplier["description"] == "Multiply a number."
    assert order["description"] == "Find an order by its number."
    assert order["inputSchema"]["properties"]["detail"]["default"] == "short"
    assert copy["inputSchema"]["properties"]["source"]["description"] == "The original"
    assert "default" not in copy["inputSchema"]["properties"]["target"]
    assert copy["inputSchema"]["required"] == ["source"]


@pytest.mark.parametrize("params", [None, 5, {"name": []}, {"name": "absent"}], ids=str)
async def test_malformed_request_gets_an_error(params):
    request = {"id": 1, "method": "tools/call", "params": params}
    assert "error" in await FunctionServer([get_order]).handle_request(request)


def test_cache_does_not_keep_a_function_alive():
    def get_number(number: int): ...

    FunctionServer([get_number])
    reference = weakref.ref(get_number)
    del get_number
    gc.collect()
    assert reference() is None


def untyped(a): ...
def variadic(*a: int): ...
def opaque(a: threading.Thread): ...
def unresolved(a: Decimal): ...


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([untyped], "`untyped` .* `a` .* no type annotation"),
        ([variadic], "`variadic` .* is variadic"),
        ([opaque], "`opaque` cannot be a tool: its parameter `a`"),
        ([unresolved], "`unresolved` .* 'Decimal' is not defined"),
        ([lambda: 1], "`<lambda>` .* `__name__`"),
        *(([create_constant(name, 1)], f"`{name}`") for name in ("a" * 53, "_a", "a__b", "é")),
        (["get_order"], "callables"),
        ([join_words, join_words], "two named"),
    ],
)
async def test_unsupported_function_is_refused_by_name(create_fake, run, functions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        await run(create_fake("", functions=functions))
