"""A program that uses the public API. `nox -s types` checks it with mypy and pyright.

It never runs. Both checkers report an unused `type: ignore`, so each one asserts an error.
"""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, assert_never, assert_type

import msgspec

import grokstream as g
from grokstream.testing import Call, Replay, Reply, Request, Scripted


class Review(msgspec.Struct):
    score: int


@dataclass
class Summary:
    line: str


class Count(TypedDict):
    total: int


def handle_event(event: g.Event) -> None:
    match event:
        case g.Text(text) | g.TextReset(text) | g.Thought(text) | g.SessionId(text):
            assert_type(text, str)
        case g.Usage():
            assert_type(event.cost_usd, float | None)
        case g.Error(kind=kind):
            assert_type(kind, g.ErrorKind)
        case g.ToolCall(input=arguments):
            assert_type(arguments, dict[str, Any])
        case g.ToolResult(failed=failed) | g.SubagentEnd(failed=failed):
            assert_type(failed, bool)
        case g.ToolProgress(output=text) | g.FileEdit(new_text=text) | g.SubagentStart(text):
            assert_type(text, str)
        case g.Plan(steps):
            assert_type(steps, tuple[g.PlanStep, ...])
        case g.Retry(attempt=count) | g.Verification(attempt_count=count):
            assert_type(count, int)
        case g.Compaction(tokens_after=token_count):
            assert_type(token_count, int | None)
        case _:
            assert_never(event)


async def approve_call(call: g.ToolCall) -> bool | str:
    return call.name == "write" or "Only writes are permitted."


def get_score(result: g.RunResult[Review]) -> int:
    return result.value.score


def create_grok() -> g.Grok:
    g.Grok(permissions="write")  # type: ignore[arg-type]
    g.Hooks(stop=approve_call)  # type: ignore[arg-type]
    return g.Grok(
        cwd=Path(),
        permissions="execute",
        executor=g.Bubblewrap(network=True, write_paths=[Path("cache")]),
        endpoint=g.Endpoint("http://127.0.0.1:8080/v1", "local"),
        budget=g.Budget(cost_usd=1),
        worktree=True,
        verify=lambda directory: (directory / "report.txt").exists(),
        approve=approve_call,
        on_question=lambda question: question.options[:1],
        hooks=g.Hooks(
            pre_tool_use=lambda call: "Denied." if call.name == "grep" else None,
            post_tool_use=lambda call, result: print(call.name, result.failed),
            stop=lambda answer: None if answer.strip() else "Give an answer.",
        ),
    )


async def use_one_shot_calls(grok: g.Grok) -> None:
    result: g.RunResult = await grok.run("Go", on_event=handle_event)
    assert_type(result.answer, str)
    assert_type((await grok.run("Go", schema={"type": "object"})).value, Any)
    assert_type((await grok.run("Go", schema=Review)).value, Review)
    assert_type((await grok.run("Go", schema=Review, check=False)).value, Review | None)
    assert_type((await grok.run("Go", schema=list[Summary])).value, list[Summary])
    await grok.run("Go", cwd=".")  # type: ignore[call-overload]
    async with grok.stream("Go", schema=Summary, activity=True) as events:
        async for event in events:
            handle_event(event)
    assert_type(events.result.value, Summary)
    assert_type(grok.stream("Go", schema=Summary, check=False), g.Stream[Summary | None])
    if changes := events.result.changes:
        assert_type(changes.files, tuple[g.ChangedFile, ...])
        await changes.apply(Path())


async def use_batches(grok: g.Grok) -> None:
    job = g.Job("Go", cwd=".", attachments=["a.png", g.Attachment("b.txt", "B")], model="other")
    results = await grok.run_many(["Go", job], schema=Count)
    assert_type(results[0].value, Count | None)
    assert_type(g.Usage.total(results), g.Usage | None)
    assert_type((await grok.run_best_of("Go", 3, get_score, schema=Review)).value, Review)
    assert_type((await grok.run_best_of("Go", schema=Review, check=False)).value, Review | None)


def use_sync_calls(grok: g.Grok) -> None:
    assert_type(grok.run_sync("Go", schema=Review).value, Review)
    assert_type(grok.run_sync("Go", schema=Review, check=False).value, Review | None)
    assert_type(grok.run_many_sync(["Go"], schema=Review)[0].value, Review | None)
    with grok.stream_sync("Go", schema=Summary) as events:
        for event in events:
            handle_event(event)
    assert_type(events.result.value, Summary)
    assert_type(grok.stream_sync("Go", schema=Summary, check=False), g.SyncStream[Summary | None])


async def use_warm_agent(grok: g.Grok) -> None:
    async with grok.connect(model="other") as agent, agent.conversation() as chat:
        assert_type(agent.grok, g.Grok)
        assert_type(agent.replace(effort="low").grok, g.Grok)
        assert_type((await agent.run("Go", schema=Count, check=False)).value, Count | None)
        assert_type((await agent.run_best_of("Go", key=get_score, schema=Review)).value, Review)
        assert_type((await agent.run_best_of("Go", schema=Count, check=False)).value, Count | None)
        assert_type((await chat.run("Go", schema=Count)).value, Count)
        assert_type(chat.stream("Go", schema=Count, check=False), g.Stream[Count | None])
        await chat.steer("Be brief")
        await chat.interrupt()
        await chat.set_model("other", effort="low")
        await chat.compact()
        await chat.rewind(0, files=True)
        assert_type(await chat.get_context_usage(), g.ContextUsage)
        await agent.run("Go", fork=await chat.capture())


async def use_sessions(grok: g.Grok) -> None:
    assert_type(await grok.get_info(), g.GrokInfo)
    for session in await grok.sessions():
        assert_type(await grok.capture(session.session_id), g.Snapshot)
        await grok.delete_session(session.session_id)


def echo_prompt(request: Request) -> str:
    return request.prompt


def use_testing_kit() -> None:
    with Scripted(Call.read("notes"), Reply("Short."), echo_prompt) as kit:
        assert_type(kit.grok().replace(model="other"), g.Grok)
    with Replay(['{"type":"end"}']) as replay:
        assert_type(replay.grok(), g.Grok)
