import dataclasses
import decimal
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, NewType, NotRequired, TypedDict

import annotated_types
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream._protocol.schema import Schema
from grokstream.testing import Replay
from tests.support import end

PydanticCount = Annotated[int, pydantic.Field(le=10)]
MsgspecCount = Annotated[int, msgspec.Meta(le=10)]
type AliasCount = PydanticCount
NewCount = NewType("NewCount", PydanticCount)


class Struct(msgspec.Struct):
    count: MsgspecCount


class Tree(msgspec.Struct):
    count: MsgspecCount
    children: list[Tree] = []


class Model(pydantic.BaseModel):
    count: int = pydantic.Field(le=10)


class StrictModel(pydantic.BaseModel, strict=True):
    count: PydanticCount


class ModelTree(pydantic.BaseModel):
    count: PydanticCount
    children: list[ModelTree] = []


@pydantic.dataclasses.dataclass
class PydanticDataclass:
    count: PydanticCount


@dataclasses.dataclass
class FieldDefault:
    count: int = pydantic.Field(le=10)


@dataclasses.dataclass
class Validated:
    count: int

    @pydantic.field_validator("count")
    @classmethod
    def check_count(cls, count):
        if count > 10:
            raise ValueError("count is over 10")
        return count


@dataclasses.dataclass
class Generic[T]:
    count: T


class Typed(TypedDict):
    count: NotRequired[Annotated[int, annotated_types.Le(10)]]


def create_dataclass(annotation):
    return dataclasses.make_dataclass("Data", [("count", annotation)])


JSON_SCHEMA = {"type": "object", "properties": {"count": {"type": "integer", "maximum": 10}}}
SCHEMAS = [
    *(Struct, Tree, Model, StrictModel, ModelTree, PydanticDataclass, FieldDefault, Validated),
    *(Typed, Generic[PydanticCount], Generic[MsgspecCount], Model | None, JSON_SCHEMA),
    *map(create_dataclass, [PydanticCount, MsgspecCount, AliasCount, NewCount]),
    dict[str, PydanticCount],
]


async def replay_answer(schema, value):
    with Replay([end(structuredOutput=value)]) as replay:
        return await replay.grok().run("Count", schema=schema, check=False)


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
def test_owning_library_validates_the_value(schema):
    load = Schema(schema).load
    assert load(b'{"count": 3.0}') == load(b'{"count": 3}')
    for count in (b"99", b'"3"', b"3.5", b"true", b"1e999"):
        with pytest.raises(ValueError):
            load(b'{"count": %s}' % count)


@dataclasses.dataclass
class Parent:
    child: Model


class Pair(NamedTuple):
    path: Path
    child: Model


@dataclasses.dataclass
class Name:
    name: str


@pytest.mark.parametrize(
    "cases",
    [
        [
            (Struct, '{"count": 3.0}', Struct(3)),
            (Tree, '{"count": 3, "children": [{"count": 4}]}', Tree(3, [Tree(4)])),
            (Parent, '{"child": {"count": 3}}', Parent(Model(count=3))),
            (JSON_SCHEMA, '{"count": 3}', {"count": 3}),
        ],
        [
            (list[Model], '[{"count": 3}]', [Model(count=3)]),
            (int, "3.0", 3),
            (int | None, "null", None),
            (Parent | Name, '{"name": "a"}', Name("a")),
        ],
    ],
    ids=["object", "other root"],
)
async def test_value_has_the_type_of_the_schema(kit, run, cases):
    for schema, answer, expected in cases:
        kit.add(answer)
        assert repr((await run(kit.grok(), schema=schema)).value) == repr(expected)


async def test_constraint_is_sent_and_enforced(kit, run):
    kit.add('{"count": 99}')
    result = await run(kit.grok(), schema=PydanticDataclass, check=False)
    assert result.error.kind == "schema"
    sent = kit.requests[0].body["response_format"]["json_schema"]["schema"]
    assert sent["properties"]["count"]["maximum"] == 10


@pytest.mark.parametrize("schema", [Struct, PydanticDataclass, JSON_SCHEMA], ids=str)
async def test_value_is_validated_even_if_the_cli_accepted_it(schema):
    result = await replay_answer(schema, {"count": 99})
    assert result.error.kind == "schema"
    assert result.value is None


async def test_missing_value_fails_the_run():
    with Replay([end()]) as replay:
        result = await replay.grok().run("Count", schema=Struct, check=False)
    assert result.error.kind == "schema"


def test_types_of_the_standard_library():
    assert Schema(list[Path]).load(b'["a"]') == [Path("a")]
    assert Schema(Pair).load(b'["a", {"count": 3}]') == Pair(Path("a"), Model(count=3))
    assert Schema(Literal[1, 2]).load(b"2.0") == 2
    assert Schema(Generic[decimal.Decimal]).load(b'{"count": "1.10"}').count.as_tuple()[2] == -2


@given(st.integers(-(2**70), 2**70), st.floats(allow_nan=False, allow_infinity=False))
def test_integral_float_is_converted_exactly(integer, number):
    data = f"[{integer}.0, {number!r}]".encode()
    assert Schema(tuple[int, float]).load(data) == (integer, number)


def test_other_exception_from_a_validator_propagates():
    schema = Schema(Annotated[int, pydantic.AfterValidator(lambda key: {}[key])])
    with pytest.raises(KeyError):
        schema.load(b"1")


@pytest.mark.parametrize(
    "schema",
    [
        msgspec.defstruct("Mixed", [("child", Model)]),
        msgspec.defstruct("Mixed", [("count", PydanticCount)]),
        msgspec.defstruct("Mixed", [("count", int, pydantic.Field(le=10))]),
        pydantic.create_model("Mixed", count=MsgspecCount),
        tuple[Struct, Model],
    ],
    ids=range(5),
)
async def test_mixture_of_libraries_is_refused(create_fake, schema):
    with pytest.raises(TypeError, match="neither library validates the other's"):
        await create_fake("").run("Count", schema=schema)


async def test_invalid_schema_is_refused_before_the_model_is_called(kit, tmp_path):
    (tmp_path / "external.json").write_text("{}")
    invalid_json_schemas = [
        {"type": "objekt"},
        {"properties": {"a": {"pattern": "("}}},
        {"required": "a"},
        {"$ref": "#/$defs/absent"},
        {"$ref": (tmp_path / "external.json").as_uri()},
    ]
    unsupported = [subprocess.Popen, json.dumps(JSON_SCHEMA), 5, {"a": object()}, Model(count=1)]
    async with kit.grok().connect() as agent:
        for runner in (kit.grok(), agent):
            for schema in invalid_json_schemas:
                with pytest.raises(ValueError, match="`schema` is not a valid JSON Schema"):
                    await runner.run("Count", schema=schema)
            for schema in [*unsupported, create_dataclass("Undefined")]:
                with pytest.raises(TypeError, match="`schema` must be"):
                    await runner.run("Count", schema=schema)
    assert kit.requests == []


def test_optional_libraries_are_imported_only_when_needed():
    program = """if True:
        import dataclasses, pathlib, sys
        from grokstream._protocol.schema import Schema
        assert "jsonschema_rs" not in sys.modules
        Schema(dataclasses.make_dataclass("Data", [("path", pathlib.Path)])).load(b'{"path": "a"}')
        print(*sorted({"pydantic", "PIL"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
