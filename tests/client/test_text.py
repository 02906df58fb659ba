"""Folding `Text` and `TextReset` gives `result.text`, and narration is not part of the answer."""

import contextlib
import random

import pytest

from grokstream import Error, SessionId, Text, TextReset, ToolCall, ToolResult, reduce
from grokstream.testing import Call, Reply

RUN_KINDS = ["headless", "acp", "conversation", "headless-verify", "acp-verify"]


def fold_text(events):
    text = ""
    for event in events:
        if isinstance(event, Text):
            text += event.text
        elif isinstance(event, TextReset):
            text = event.text
    return text


def create_deltas(rng):
    return rng.choices(["a", "ab ", "é\n", "😀"], k=rng.randint(1, 4))


def create_turn(rng):
    """Return the replies of a turn with a subagent and a retry at random indices, and its texts."""
    calls = rng.sample([Call.read("x"), Call.subagent("sub")], k=2)
    messages = [Reply(create_deltas(rng), [call]) for call in calls] + [Reply(create_deltas(rng))]
    replies = []
    for message in messages:
        replies.append(message)
        if message.calls == [Call.subagent("sub")]:
            replies.append(Reply(create_deltas(rng)))
    replies.insert(rng.randrange(len(replies)), Reply(create_deltas(rng), drop=True))
    return replies, ["".join(message.text) for message in messages]


@contextlib.asynccontextmanager
async def open_runner(kit, run_kind):
    """Yield an object with `run` and `stream`. With `verify`, a run has two turns."""
    if run_kind == "conversation":
        async with kit.grok(permissions="full").connect() as agent, agent.conversation() as chat:
            yield chat
    else:
        protocol, _, has_verify = run_kind.partition("-")
        outcomes = iter(["Not yet", True])
        verify = (lambda _: next(outcomes)) if has_verify else None
        yield kit.grok(permissions="full", protocol=protocol, verify=verify)


@pytest.mark.parametrize("run_kind", RUN_KINDS)
async def test_the_fold_of_a_random_run_is_its_text(kit, run_kind, request):
    rng, texts, events = random.Random(request.node.name), [], []
    for _ in range(2 if "verify" in run_kind else 1):
        replies, turn_texts = create_turn(rng)
        kit.add(*replies)
        texts += turn_texts
    async with open_runner(kit, run_kind) as runner:
        result = await runner.run("Go", on_event=events.append)
    assert result.text == "".join(texts)
    assert result.answer == texts[-1]
    assert result.text_verified
    assert fold_text(events) == result.text
    assert reduce(events).text == result.text
    assert events[-1] == SessionId(result.session_id)
    assert result.usage is None


@pytest.mark.parametrize("run_kind", RUN_KINDS[:4])
async def test_the_fold_of_an_interrupted_run_is_its_text(create_kit, run_kind):
    kit, events = create_kit(Reply("Dropped", drop=True), Reply(["a"] * 200, delay=0.05)), []
    async with open_runner(kit, run_kind) as runner:
        runner = runner if run_kind == "conversation" else runner.replace(timeout=6)
        async for event in (stream := runner.stream("Go", check=False)):
            events.append(event)
            if run_kind == "conversation" and event == Text("a"):
                await runner.interrupt()
    assert isinstance(events[-1], Error)
    assert fold_text(events) == stream.result.text
    assert reduce(events).text == stream.result.text


async def test_acp_resets_the_text_at_the_retry_and_headless_at_the_end(kit):
    events = {"acp": [], "headless": []}
    for protocol, protocol_events in events.items():
        kit.add(Reply(["Hello ", "wor"], drop=True), "Hello world")
        await kit.grok(protocol=protocol).run("Go", on_event=protocol_events.append)
    dropped = [Text("Hello "), Text("wor")]
    assert events["acp"][:-1] == [*dropped, TextReset(""), Text("Hello world")]
    assert events["headless"][:-1] == [*dropped, Text("Hello world"), TextReset("Hello world")]


async def test_hosted_searches_are_named_and_end_the_narration(create_kit, run):
    web_search = Call.web_search("cats", sources=["https://example.com"])
    reply = Reply(["Looking. ", web_search, "More. ", Call.x_search("dogs"), "[1,\n", "2]"])
    kit, events = create_kit(reply, reply, backend="responses"), []
    result = await run(kit.grok(), schema=list[int], activity=True, on_event=events.append)
    calls = [(event.name, event.input) for event in events if isinstance(event, ToolCall)]
    assert calls == [("web_search", {"query": "cats"}), ("x_search", {"query": "dogs"})]
    assert [type(event) for event in events[:-2]] == [Text, ToolCall, ToolResult] * 2 + [Text] * 2
    assert result.value == [1, 2]
    assert result.text == "Looking. More. [1,\n2]"
    assert result.answer == "[1,\n2]"
    assert result.usage.total_tokens == 110
    assert reduce(events).answer == result.answer

    mismatch = await run(kit.grok(), schema={"type": "object"}, check=False)
    assert mismatch.error.kind == "schema"
    assert mismatch.answer == result.answer


async def test_a_retry_discards_the_narration_of_a_hosted_search(create_kit, run):
    narration = ["Looking. ", Call.web_search("cats")]
    replies = Reply([*narration, "Do"], drop=True), Reply([*narration, "Done"])
    kit, events = create_kit(*replies, backend="responses"), []
    result = await run(kit.grok(), on_event=events.append)
    assert result.answer == "Done"
    assert result.text.split() == ["Looking.", "Done"]
    assert fold_text(events) == result.text
