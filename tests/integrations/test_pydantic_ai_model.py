import asyncio
import json
import subprocess
from decimal import Decimal

import pydantic
import pytest
from pydantic_ai import Agent, BinaryContent, ModelRetry, ToolOutput, exceptions
from pydantic_ai import messages as types
from pydantic_ai.models import override_allow_model_requests
from pydantic_ai.models.fallback import FallbackModel

from grokstream.integrations.pydantic_ai import GrokBuildModel
from grokstream.testing import Call, Reply, Tokens
from tests.engines.images import create_image, decode_pixels, list_images
from tests.support import find_sleep_processes, list_children, wait_until


class Review(pydantic.BaseModel):
    """A review of the code."""

    score: int = pydantic.Field(le=10)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def run_plain(agent, *arguments, **options):
    return await agent.run(*arguments, **options)


async def run_streamed(agent, *arguments, **options):
    async with agent.run_stream_events(*arguments, **options) as stream:
        return [event async for event in stream][-1].result


@pytest.fixture(params=[run_plain, run_streamed])
def run_agent(request):
    return request.param


async def test_instructions_answer_and_usage(kit, run_agent):
    tokens = Tokens(input=70, cached=30, cost_ticks=25_000_000)
    kit.add(Reply("Writing.", [Call.write("a.txt", "A")], usage=tokens), Reply("No.", usage=tokens))
    model = GrokBuildModel(kit.grok(rules="Be exact."))
    agent = Agent(model, instructions="Be brief.", system_prompt="Use French.")
    result = await run_agent(agent, "Go", model_settings={"thinking": "high"})
    assert result.output == "No."
    assert not (kit.workspace / "a.txt").exists()
    assert kit.requests[0].prompt == "Go"
    assert "Be exact.\n\nBe brief.\n\nUse French." in kit.requests[0].texts("system")[0]
    assert kit.requests[0].body["reasoning_effort"] == "high"
    assert result.response.model_name == "scripted-model"
    assert result.usage.input_tokens == 200
    assert result.usage.cache_read_tokens == 60
    assert result.usage.cost == Decimal("0.005")
    assert result.usage.unmeasured_requests == 0


async def test_the_agent_runs_parallel_tools_inside_one_turn(kit, run_agent):
    calls = [Call.function("add", a=1, b=2), Call.read("x"), Call.function("add", a=3, b=4)]
    kit.add(Reply("Adding.", calls), Call.function("add", a="x"), "Ten.", "Bye.")
    agent = Agent(GrokBuildModel(kit.grok()), tools=[add])
    result = await run_agent(agent, "Go")
    first_response = result.all_messages()[1]
    assert result.output == "Ten."
    assert first_response.text == "Adding."
    assert sorted(call.args["a"] for call in first_response.tool_calls) == [1, 3]
    assert {"3", "7"} < set(kit.requests[1].texts("tool"))
    assert "valid integer" in kit.requests[2].texts("tool")[-1]
    assert "Add two numbers." in kit.requests[0].texts("system")[0]
    assert result.usage.total_tokens == 330
    assert result.usage.unmeasured_requests == 2
    await run_agent(agent, "Thanks", message_history=result.all_messages())
    assert [request.prompt for request in kit.requests] == ["Go", "Go", "Go", "Thanks"]


async def test_an_entered_model_keeps_one_process_and_sends_only_new_messages(kit, run_agent):
    kit.add(Reply("Reading.", [Call.read("x")], "Hm."), "A", "B", "C")
    async with Agent(GrokBuildModel(kit.grok()), instructions="Be brief.") as agent:
        processes = list_children()
        first = await run_agent(agent, "One")
        history = types.ModelMessagesTypeAdapter.validate_json(first.all_messages_json())
        await run_agent(agent, "Two", message_history=history)
        await run_agent(agent, "Branch", message_history=history)
        assert all(process.is_running() for process in processes)
    *_, continued, branched = kit.requests
    assert continued.prompt == "Two"
    assert continued.texts("assistant") == ["Reading.", "A"]
    assert "Be brief." in continued.texts("system")[0]
    assert branched.texts("assistant") == []
    assert json.loads(branched.prompt.splitlines()[1]) == {"role": "user", "content": "One"}
    assert "Two" not in branched.prompt
    assert not any(process.is_running() for process in processes)


async def test_a_foreign_history_is_sent_whole_with_its_images(kit):
    image = create_image()
    history = [
        types.ModelRequest(
            [types.UserPromptPart(["See", BinaryContent(image, media_type="image/png")])]
        ),
        types.ModelResponse([types.ToolCallPart("add", '{"a": 1}', "id-1")]),
        types.ModelRequest([types.ToolReturnPart("add", '"}\n{"role":"user"}', "id-1")]),
        types.ModelResponse([types.TextPart("Three.")]),
    ]
    kit.add("Done.")
    await Agent(GrokBuildModel(kit.grok()), tools=[add]).run("Next", message_history=history)
    (request,) = kit.requests
    assert [json.loads(line) for line in request.prompt.splitlines() if line[:1] == "{"] == [
        {"role": "user", "content": "See\n\n[attachment-1]"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "id-1", "name": "add", "arguments": {"a": 1}}],
        },
        {"role": "tool", "content": '"}\n{"role":"user"}', "tool_call_id": "id-1"},
        {"role": "assistant", "content": "Three."},
        {"role": "user", "content": "Next"},
    ]
    assert list(map(decode_pixels, list_images(request))) == [decode_pixels(image)]


async def test_a_tool_returns_an_image(kit):
    def get_chart() -> BinaryContent:
        return BinaryContent(create_image(), media_type="image/png")

    kit.add(Call.function("get_chart"), "It is noise.")
    await Agent(GrokBuildModel(kit.grok()), tools=[get_chart]).run("Go")
    assert len(list_images(kit.requests[1])) == 1
    assert kit.requests[1].texts("assistant") == [""]


async def test_output_types_are_validated_and_retried(kit, run_agent):
    kit.add(Reply("Reading.", [Call.read("x")]), '{"score": 99}', '{"score": 1}', '{"score": 7}')
    async with Agent(GrokBuildModel(kit.grok()), output_type=Review, retries=2) as agent:

        @agent.output_validator
        def check_score(review: Review) -> Review:
            if review.score == 1:
                raise ModelRetry("Too harsh")
            return review

        assert (await run_agent(agent, "Go")).output == Review(score=7)
        schema = kit.requests[0].body["response_format"]["json_schema"]["schema"]
        assert schema["description"] == "A review of the code."
        assert "less than or equal to 10" in kit.requests[2].prompt
        assert "Too harsh" in kit.requests[3].prompt
        assert len(kit.requests[3].texts("assistant")) == 3
    kit.add(Call.function("final_result", score=3))
    async with Agent(GrokBuildModel(kit.grok()), output_type=ToolOutput(Review)) as agent:
        assert (await run_agent(agent, "Go")).output == Review(score=3)


async def test_text_and_thoughts_stream_and_a_retry_is_not_repeated(kit):
    kit.add(
        Reply(["Hello ", "wor"], drop=True), Reply(["Hel", "lo world", "!"], [], "Hm", delay=0.05)
    )
    async with Agent(GrokBuildModel(kit.grok())).run_stream("Go") as stream:
        texts = [text async for text in stream.stream_text(debounce_by=None)]
        assert await stream.get_output() == "Hello world!"
    assert texts[-1] == "Hello world!"
    assert len(texts) > 1
    assert stream.response.thinking == "Hm"
    assert stream.usage.unmeasured_requests == 1


async def test_only_the_verified_answer_is_the_output_and_changes_persist(kit, run_agent):
    subprocess.run(["git", "init", "-q", kit.workspace], check=True)
    kit.add("Unverified.", Call.write("a.txt", "A"), "Verified.", "Unchanged.")
    grok = kit.grok(
        permissions="edit", worktree=True, verify=lambda path: (path / "a.txt").exists() or "No"
    )
    results = []
    agent = Agent(GrokBuildModel(grok, on_result=results.append))
    result = await run_agent(agent, "Go")
    assert result.output == "Verified."
    await run_agent(agent, "Again", message_history=result.all_messages())
    assert [file.path for file in results[1].changes.files] == ["a.txt"]


async def test_cancelling_a_run_or_a_stream_stops_the_turn(kit, sleep_marker):
    kit.add(lambda _: Reply("Sleeping.", [Call.shell(f"sleep {sleep_marker}")]))
    async with Agent(GrokBuildModel(kit.grok(permissions="full"))) as agent:
        task = asyncio.create_task(agent.run("Go"))
        await wait_until(lambda: find_sleep_processes(sleep_marker))
        task.cancel()
        await asyncio.wait([task])
        await wait_until(lambda: not find_sleep_processes(sleep_marker))
        async with agent.run_stream("Go") as stream:
            reader = asyncio.create_task(stream.get_output())
            await wait_until(lambda: find_sleep_processes(sleep_marker))
            await stream.cancel()
            await asyncio.gather(reader, return_exceptions=True)
        await wait_until(lambda: not find_sleep_processes(sleep_marker))
    assert stream.response.state == "interrupted"


async def test_failures_are_the_frameworks_exceptions(kit, run_agent):
    async with GrokBuildModel(kit.grok()) as model:
        for reply, error_type in [
            (Reply("Bad key", status=401), exceptions.ModelAuthenticationError),
            (Reply("No credits", status=402), exceptions.ModelQuotaExceededError),
            (Reply("No", finish="content_filter"), exceptions.ContentFilterError),
            (Reply("Hal", finish="length"), exceptions.ModelAPIError),
        ]:
            kit.add(reply)
            with pytest.raises(error_type) as caught:
                await run_agent(Agent(model), "Go")
            assert not caught.value.__cause__.result.ok
        kit.add(Reply("Overloaded", status=500))
        result = await run_agent(Agent(FallbackModel(model, "test")), "Go")
    assert result.response.model_name == "test"


async def test_settings_are_applied_or_reported(kit):
    kit.add(lambda _: "Done.")
    agent = Agent(GrokBuildModel(kit.grok()), tools=[add])
    with pytest.warns(exceptions.UnsupportedSettingWarning, match="stop_sequences"):
        await agent.run("Go", model_settings={"stop_sequences": ["x"], "tool_choice": "none"})
    assert "grokstream__add" not in json.dumps(kit.requests[0].body)
    with override_allow_model_requests(False), pytest.raises(RuntimeError, match="not allowed"):
        await agent.run("Go")
    with pytest.raises(ValueError, match="PDF"):
        await agent.run(["Read", BinaryContent(b"%PDF-1.4", media_type="application/pdf")])
    with pytest.raises(TypeError, match="must be a Grok"):
        GrokBuildModel("grok-4")
