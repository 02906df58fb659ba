"""`ChatGrokBuild`, and through it the session handling that both frameworks' models share."""

import asyncio
import base64
import gc
import json
import random
import subprocess
import sys

import pydantic
import pytest
from langchain.agents import create_agent
from langchain_core import exceptions
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool

from grokstream.integrations._model import bridge
from grokstream.integrations.langchain import ChatGrokBuild
from grokstream.testing import Call, Reply
from tests.engines.images import create_image, decode_pixels, list_images
from tests.support import VERSIONS, get_cli_path, list_children, wait_until, wait_until_sync

ADD_CALL = Call.function("add", a=1, b=2)


class Review(pydantic.BaseModel):
    score: int = pydantic.Field(le=10)


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def append_result(response):
    return [HumanMessage("Go"), response, add.invoke(response.tool_calls[0])]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("stream_mode", ["values", ["values", "messages"]], ids=["plain", "stream"])
def test_an_agent_runs_its_tools_in_one_session(create_kit, version, stream_mode):
    kit = create_kit(executable=get_cli_path(version))
    kit.add(Reply("Reading.", [Call.read("x")]), Reply("Adding.", [ADD_CALL] * 2), '{"score": 3}')
    kit.add('{"score": 4}')
    model = ChatGrokBuild(grok=kit.grok())
    agent = create_agent(model, [add], system_prompt="Be brief.", response_format=Review, name="a")

    def run_agent(messages):
        *_, item = agent.stream({"messages": messages}, stream_mode=stream_mode)
        return item if stream_mode == "values" else item[1]

    state = run_agent("Go")
    _, call_message, *_, answer = state["messages"]
    assert state["structured_response"] == Review(score=3)
    assert len(call_message.tool_calls) == 2
    assert call_message.usage_metadata is None
    assert answer.usage_metadata["total_tokens"] == 330
    assert kit.requests[2].texts("tool")[-2:] == ["3", "3"]
    assert "Be brief." in kit.requests[0].texts("system")[0]
    assert run_agent([*state["messages"], "Again"])["structured_response"] == Review(score=4)
    assert [request.prompt for request in kit.requests] == ["Go", "Go", "Go", "Again"]


async def test_concurrent_requests_get_their_own_tool_results(kit):
    def respond(request):
        if request.after_tools:
            return request.texts("tool")[0]
        return Call.function("add", a=int(request.prompt), b=100)

    kit.add(respond)
    async with ChatGrokBuild(grok=kit.grok()) as model:
        states = await create_agent(model, [add]).abatch([{"messages": str(n)} for n in range(6)])
    assert [state["messages"][-1].text for state in states] == [str(n) for n in range(100, 106)]


async def test_only_an_unchanged_history_continues_its_session(kit):
    kit.add(lambda _: "A")
    async with ChatGrokBuild(grok=kit.grok()) as model:
        answer = await model.ainvoke("One")
        await model.ainvoke(["Edited", answer, "Two"])
        await model.ainvoke(["One", AIMessage("Edited"), "Two"])
        await model.ainvoke([SystemMessage("New rule"), "One", answer, "Two"])
        await model.ainvoke(["One", answer, "Two"], model="other")
        await model.ainvoke(["One", answer, "Two"])
    assert [request.texts("assistant") for request in kit.requests[1:]] == [[], [], [], [], ["A"]]
    assert all('"content":"Two"' in request.prompt for request in kit.requests[1:-1])
    assert kit.requests[-2].body["model"] == "other-model"


async def test_a_result_after_the_timeout_is_sent_with_the_whole_history(kit):
    kit.add(ADD_CALL, "Three.")
    model = ChatGrokBuild(grok=kit.grok(), tool_timeout=0.2).bind_tools([add])
    response = await model.ainvoke("Go")
    await wait_until(lambda: not list_children())
    assert (await model.ainvoke(append_result(response))).text == "Three."
    assert json.loads(kit.requests[1].prompt.splitlines()[-1])["content"] == "3"


async def test_a_suspended_turn_is_stopped_by_a_limit_a_user_message_and_exit(kit, monkeypatch):
    monkeypatch.setattr(bridge, "MAX_SUSPENDED_TURNS", 2)
    kit.add(lambda _: ADD_CALL)
    results = []
    async with ChatGrokBuild(grok=kit.grok(), on_result=results.append) as model:
        bound_model = model.bind_tools([add])
        responses = [await bound_model.ainvoke("Go") for _ in range(3)]
        await wait_until(lambda: len(results) == 1)
        await bound_model.ainvoke([*append_result(responses[2]), "Also this"])
        assert len(results) == 2
        assert "Also this" in kit.requests[-1].prompt
    assert [result.error.kind for result in results] == ["cancelled"] * 4
    assert len(kit.requests) == 4


def test_a_suspended_turn_ends_with_its_model_or_its_event_loop(kit):
    kit.add(ADD_CALL, ADD_CALL, "Three.")
    model = ChatGrokBuild(grok=kit.grok()).bind_tools([add])
    model.invoke("Go")
    assert list_children()
    model = ChatGrokBuild(grok=kit.grok()).bind_tools([add])
    gc.collect()
    assert wait_until_sync(lambda: not list_children())
    response = asyncio.run(model.ainvoke("Go"))
    assert wait_until_sync(lambda: not list_children())
    assert model.invoke(append_result(response)).text == "Three."


def test_a_program_exits_cleanly_with_a_suspended_turn_and_an_unfinished_stream(kit):
    kit.add(Call.function("Review", score=1), Reply(["word "] * 500, delay=0.1))
    code = """if True:
        from grokstream.integrations.langchain import ChatGrokBuild
        model = ChatGrokBuild()
        assert model.bind_tools([{"name": "Review", "parameters": {}}]).invoke("Go").tool_calls
        stream = model.stream("Go")
        next(stream)
    """
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=kit.env,
        cwd=kit.workspace,
        capture_output=True,
        timeout=40,
    )
    assert process.stderr == b""
    assert process.returncode == 0


def test_a_sync_block_keeps_one_process_and_closing_a_stream_stops_its_turn(kit):
    kit.add(Reply(["word "] * 500, delay=0.1), "Done.")
    results = []
    with ChatGrokBuild(grok=kit.grok(), on_result=results.append) as model:
        processes = list_children()
        for _ in model.stream("Go"):
            break
        assert model.invoke("Go").text == "Done."
        assert all(process.is_running() for process in processes)
    assert [result.ok for result in results] == [False, True]


async def test_a_stream_has_each_message_once_whatever_is_retried(kit):
    generator = random.Random(0)

    def script_message(text, calls=()):
        cut, split = generator.randrange(len(text)), generator.randrange(len(text))
        kit.add(Reply(text[:cut], drop=True), Reply([text[:split], text[split:]], calls))

    async with ChatGrokBuild(grok=kit.grok()) as model:
        bound_model = model.bind_tools([add])

        async def stream_message(messages):
            first, *chunks = [chunk async for chunk in bound_model.astream(messages)]
            return first + chunks

        script_message("Reading the file.", [Call.read("x")])
        script_message("Adding the numbers.", [ADD_CALL])
        script_message("The sum is three.")
        response = await stream_message("Go")
        assert response.text == "Reading the file.\n\nAdding the numbers."
        assert (await stream_message(append_result(response))).text == "The sum is three."
        assert kit.requests[-1].prompt == "Go"

        kit.add(Reply("Wrong", drop=True), "Right", Reply("Wrong", drop=True), "Right")
        assert (await model.ainvoke("Go")).text == "Right"
        with pytest.raises(exceptions.ModelConnectionError, match="already streamed"):
            await stream_message("Go")


def test_a_stream_has_reasoning_and_omits_a_subagents_text(kit):
    kit.add(Call.subagent("Help"), "Internal.", Reply("Done.", thought="Hm."))
    first, *chunks = ChatGrokBuild(grok=kit.grok(permissions="full")).stream("Go")
    assert (first + chunks).content_blocks == [
        {"type": "reasoning", "reasoning": "Hm."},
        {"type": "text", "text": "Done."},
    ]


def test_a_copy_uses_its_own_settings(kit):
    kit.add("A")
    model = ChatGrokBuild(grok=kit.grok())
    copy = model.model_copy(update={"grok": kit.grok(rules="Be brief.")})
    copy.invoke("Go")
    assert "Be brief." in kit.requests[0].texts("system")[0]


def test_structured_output_never_returns_an_invalid_value(kit):
    kit.add(lambda _: '{"score": 99}')
    with ChatGrokBuild(grok=kit.grok()) as model:
        with pytest.raises(exceptions.OutputParserException, match="schema"):
            model.with_structured_output(Review.model_json_schema()).invoke("Go")
        output = model.with_structured_output(Review, include_raw=True).invoke("Go")
    assert output["parsed"] is None
    assert output["raw"].text == '{"score": 99}'
    assert isinstance(output["parsing_error"], exceptions.OutputParserException)


def test_images_tool_errors_and_names_that_the_cli_does_not_accept(kit):
    def call_the_offered_tool(request):
        (line,) = [
            line for line in request.texts("system")[0].splitlines() if "grokstream__" in line
        ]
        return Call("use_tool", {"tool_name": json.loads(line)["name"], "tool_input": {}})

    kit.add(call_the_offered_tool, "Done.")
    images = [create_image(seed=seed) for seed in range(3)]
    first, second, third = (base64.b64encode(image).decode() for image in images)
    prompt = HumanMessage(
        [
            {"type": "image", "base64": first, "mime_type": "image/png"},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{second}"}},
        ]
    )
    name = "mcp__charts__" + "x" * 60
    model = ChatGrokBuild(grok=kit.grok()).bind_tools([{"name": name, "parameters": {}}])
    response = model.invoke([prompt])
    (call,) = response.tool_calls
    content = [{"type": "image", "base64": third, "mime_type": "image/png"}]
    model.invoke([prompt, response, ToolMessage(content, tool_call_id=call["id"], status="error")])
    assert call["name"] == name
    assert "The tool call failed." in kit.requests[1].texts("tool")[0]
    assert [*map(decode_pixels, list_images(kit.requests[1]))] == [*map(decode_pixels, images)]


def test_failures_and_unsupported_input_are_reported(kit):
    kit.add("No call.", Reply("Slow down", status=429), Reply("Done.", usage=None))
    model = ChatGrokBuild(grok=kit.grok())
    with pytest.raises(exceptions.ModelError, match="requires a tool call"):
        model.bind_tools([add], tool_choice="add").invoke("Go")
    with pytest.raises(exceptions.ModelRateLimitError):
        model.invoke("Go")
    with pytest.warns(UserWarning, match="ignores stop, temperature"):
        assert model.invoke("Go", stop=["x"], temperature=0).usage_metadata is None
    with pytest.warns(UserWarning, match="ignores max_tokens"):
        ChatGrokBuild(max_tokens=5)
    with pytest.raises(ValueError, match="selects none"):
        model.bind_tools([add], tool_choice="subtract")
    with pytest.raises(ValueError, match="cannot send this 'image' block"):
        model.invoke([HumanMessage([{"type": "image", "url": f"{kit.url}/a.png"}])])
