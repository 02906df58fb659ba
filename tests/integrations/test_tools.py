import asyncio
import json
import runpy
import subprocess
import sys
from decimal import Decimal

import pydantic
import pydantic_ai
import pytest
from pydantic_ai.capabilities import AbstractCapability, Capability

from grokstream import Grok, SessionId, Text, TextReset, Thought, ToolCall, ToolResult, Usage
from grokstream.integrations.pydantic_ai import GrokCapabilityProgress, GrokProgress, grok_tool
from grokstream.testing import Call, Replay, Reply, Tokens
from tests.integrations import frameworks
from tests.integrations.frameworks import (
    LangChainDriver,
    LangChainSyncDriver,
    OpenAiAgentsDriver,
    PydanticAiDriver,
)
from tests.support import EXAMPLES, end, find_sleep_processes, text, wait_until

ASYNC_DRIVERS = [PydanticAiDriver, LangChainDriver, OpenAiAgentsDriver]


class Review(pydantic.BaseModel):
    score: int = pydantic.Field(le=10)


@pytest.fixture(params=[*ASYNC_DRIVERS, LangChainSyncDriver])
def driver_type(request):
    return request.param


async def test_the_model_gets_the_answer_and_the_caller_gets_the_events(driver_type, kit):
    kit.add(Reply("Looking.", [Call.read("x")], "Hm."), Reply("Wro", drop=True), "Short.")
    results = []
    outcome = await driver_type(kit.grok(), on_result=results.append).run("Read the notes")
    assert outcome.outputs == ["Short."]
    assert not outcome.failed
    assert [result.text for result in results] == ["Looking.Short."]
    assert kit.requests[0].prompt == "Read the notes"
    assert list(map(type, outcome.events[:4])) == [Thought, Text, ToolCall, ToolResult]
    assert TextReset("Looking.Short.") in outcome.events
    assert SessionId(results[0].session_id) in outcome.events


async def test_a_failed_run_and_an_empty_prompt_are_tool_errors(driver_type, kit):
    kit.add(Reply("Half an ans", finish="content_filter"))
    driver = driver_type(kit.grok())
    outcome = await driver.run("Go")
    assert outcome.failed
    assert "(refusal)" in outcome.outputs[0]
    assert "Half" not in outcome.outputs[0]
    outcome = await driver.run(" ")
    assert outcome.failed
    assert "prompt is empty" in outcome.outputs[0]


async def test_a_configuration_error_is_raised_to_the_developer(driver_type, kit, tmp_path):
    with pytest.raises(Exception, match="npm install"):
        await driver_type(Grok(executable=tmp_path / "missing")).run("Go")
    with pytest.raises(Exception, match="not a valid JSON Schema"):
        await driver_type(kit.grok(), schema={"type": "nonexistent"}).run("Go")
    with pytest.raises(TypeError, match="needs a Grok"):
        driver_type("my-repo")


def test_the_prompt_is_the_only_parameter():
    schemas = [
        PydanticAiDriver(Grok()).tool.tool_def.parameters_json_schema,
        LangChainDriver(Grok()).tool.tool_call_schema.model_json_schema(),
        OpenAiAgentsDriver(Grok()).tool.params_json_schema,
    ]
    assert [list(schema["properties"]) for schema in schemas] == [["prompt"]] * 3


async def test_a_schema_gives_validated_json(driver_type, kit):
    kit.add('{"score": 7}', '{"score": 99}')
    outcome = await driver_type(kit.grok(), schema=Review).run("Rate it", "Rate it again")
    assert json.loads(outcome.outputs[0]) == {"score": 7}
    assert outcome.failed
    assert "(schema)" in outcome.outputs[1]


async def test_a_persistent_session_lasts_for_one_agent_run(driver_type, kit):
    kit.add("A", "B", "C")
    driver = driver_type(kit.grok(), persist_session=True)
    await driver.run("First", "Second")
    await driver.run("Third")
    assert [request.texts("assistant") for request in kit.requests] == [[], ["A"], []]


@pytest.mark.parametrize("driver_type", ASYNC_DRIVERS)
async def test_a_warm_agent_and_a_conversation(driver_type, kit):
    kit.add(*"ABCDEF")
    async with kit.grok().connect() as agent, agent.conversation() as conversation:
        await driver_type(agent).run("First", "Second")
        await driver_type(agent, persist_session=True).run("First", "Second")
        await driver_type(conversation, persist_session=True).run("First", "Second")
    histories = [request.texts("assistant") for request in kit.requests]
    assert histories == [[], [], [], ["C"], [], ["E"]]


async def test_changes_and_verification_are_reported_and_persist(driver_type, kit):
    subprocess.run(["git", "init", "-q", kit.workspace], check=True)
    kit.add(Call.write("a.txt", "A"), "One.", Call.write("b.txt", "B"), "Two.")
    grok = kit.grok(
        permissions="edit",
        worktree=True,
        verify=lambda directory: (directory / "b.txt").exists() or "b.txt is missing",
        max_attempts=1,
    )
    failure, success = (await driver_type(grok, persist_session=True).run("A", "B")).outputs
    assert "(verification)" in failure
    assert json.loads(failure.splitlines()[-1])["changed_files"] == {"a.txt": "added"}
    assert json.loads(success) == {
        "answer": "Two.",
        "changed_files": {"a.txt": "added", "b.txt": "added"},
        "applied_to_workspace": False,
        "verification": {"passed": True, "attempt_count": 1, "output": ""},
    }


async def test_edits_in_the_workspace_are_reported(kit):
    (kit.workspace / "b.txt").write_text("old")
    calls = [Call.write("a.txt", "A"), Call.edit("b.txt", "old", "new"), Call.write("../c", "C")]
    kit.add(Reply(calls=calls), "Done.")
    (output,) = (await PydanticAiDriver(kit.grok(permissions="edit")).run("Go")).outputs
    assert json.loads(output)["changed_files"] == {"a.txt": "edited", "b.txt": "edited"}


@pytest.mark.parametrize("driver_type", ASYNC_DRIVERS)
async def test_cancelling_the_agent_stops_the_cli(driver_type, kit, sleep_marker):
    kit.add(Call.shell(f"sleep {sleep_marker}"))
    results = []
    driver = driver_type(kit.grok(permissions="full"), on_result=results.append)
    task = asyncio.create_task(driver.run("Go"))
    await wait_until(lambda: find_sleep_processes(sleep_marker))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await wait_until(lambda: results and not find_sleep_processes(sleep_marker))
    assert results[0].error.kind == "cancelled"


@pytest.mark.parametrize("finish", [None, "content_filter"])
async def test_usage_is_added_to_the_frameworks_even_after_a_failure(kit, finish):
    tokens = Tokens(input=70, cached=30, output=9, reasoning=4, cost_ticks=25_000_000)
    kit.add(lambda _: Reply("Short.", usage=tokens, finish=finish))
    assert (await PydanticAiDriver(kit.grok()).run("Go")).usage == pydantic_ai.RunUsage(
        input_tokens=100,
        cache_read_tokens=30,
        output_tokens=9,
        output_reasoning_tokens=4,
        cost=Decimal("0.0025"),
        tool_calls=0 if finish else 1,
        requests=2,
    )
    usage = (await OpenAiAgentsDriver(kit.grok()).run("Go")).usage
    assert usage.input_tokens == 100
    assert usage.total_tokens == 109
    assert usage.input_tokens_details.cached_tokens == 30
    assert usage.output_tokens_details.reasoning_tokens == 4
    for driver_type in (LangChainDriver, LangChainSyncDriver):
        assert (await driver_type(kit.grok()).run("Go")).usage["scripted-model"] == {
            "input_tokens": 100,
            "output_tokens": 9,
            "total_tokens": 109,
            "input_token_details": {"cache_read": 30, "cache_creation": 0},
            "output_token_details": {"reasoning": 4},
        }


async def test_unknown_usage_is_not_zero(kit, caplog):
    kit.add(lambda _: Reply("Short.", usage=None))
    usage = (await PydanticAiDriver(kit.grok()).run("Go")).usage
    assert usage.unmeasured_requests == 1
    assert usage.cost is None
    assert (await LangChainDriver(kit.grok()).run("Go")).usage == {}
    assert (await OpenAiAgentsDriver(kit.grok()).run("Go")).usage.request_usage_entries == []
    assert "usage of a `grok_build` run is unknown" in caplog.text


async def test_deltas_are_merged_and_none_is_lost(driver_type):
    words = [f"{number} " for number in range(20_000)]
    with Replay([*map(text, words), end()]) as replay:
        deltas = (await driver_type(replay.grok()).run("Go")).events[:-1]
    assert "".join(delta.text for delta in deltas) == "".join(words)
    assert len(deltas) < 1000


async def test_the_tool_works_in_a_pydantic_ai_capability(kit):
    kit.add(lambda _: "Short.")
    tool = grok_tool(kit.grok())

    class CodingCapability(AbstractCapability):
        def get_toolset(self):
            return pydantic_ai.FunctionToolset([tool])

    for capability in (CodingCapability(), Capability(tools=[tool])):
        agent = pydantic_ai.Agent(frameworks.create_pydantic_model("Go"), capabilities=[capability])
        async with agent.run_stream_events("Go") as stream:
            items = [item async for item in stream]
        progress = [
            item for item in items if isinstance(item, GrokProgress | GrokCapabilityProgress)
        ]
        assert [type(item.event) for item in progress] == [Text, SessionId, Usage]
        assert items[-1].result.output == "Done"


async def test_the_langchain_tool_outside_a_graph(kit):
    kit.add(lambda _: "Short.")
    tool, arguments = LangChainDriver(kit.grok(), name="coder").tool, {"prompt": "Go"}
    assert tool.invoke(arguments) == "Short."
    events = [e async for e in tool.astream_events(arguments) if e["event"] == "on_custom_event"]
    assert events[0]["name"] == "coder"
    assert events[0]["data"] == Text("Short.")
    async with kit.grok().connect() as agent:
        with pytest.raises(TypeError, match="needs `ainvoke`"):
            LangChainDriver(agent).tool.invoke(arguments)


@pytest.mark.parametrize(
    ("example", "create_model"),
    [
        ("pydantic_ai_agent", frameworks.create_pydantic_model),
        ("langchain_agent", frameworks.create_langchain_model),
        ("openai_agent", frameworks.create_openai_model),
    ],
)
async def test_the_examples(default_kit, capsys, example, create_model):
    default_kit.add("With pytest.")
    await runpy.run_path(str(EXAMPLES / f"{example}.py"))["main"](create_model("Read the notes"))
    assert capsys.readouterr().out.startswith("Done")
    assert [request.prompt for request in default_kit.requests] == ["Read the notes"]


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("langchain", "langchain_core", "langchain"),
        ("openai_agents", "agents", "openai-agents"),
        ("opentelemetry", "opentelemetry", "opentelemetry"),
        ("temporal", "temporalio", "temporal"),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, package, extra):
    code = f"import sys; sys.modules[{package!r}] = None; import grokstream.integrations.{module}"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert stderr.endswith(f"pip install 'grokstream[{extra}]'\n")
