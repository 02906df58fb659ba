import contextvars

import anyio
import pytest

from grokstream import Hooks, Job, Question
from grokstream._engines.acp import callback_scope
from grokstream.testing import Call, Reply
from tests.support import script_by_prompt


def raise_error(*_):
    raise KeyError("faulty callback")


def list_files(kit):
    return sorted(path.name for path in kit.workspace.iterdir())


async def test_tool_hooks_see_every_call_under_full(kit, run, caplog):
    writes = [Call.write(name, "x") for name in ("allowed", "denied", "raises")]
    kit.add(script_by_prompt(Go=[*writes, Call.subagent("sub"), "Done"], sub=[writes[1], "Sub"]))
    calls, results = [], []

    async def check_call(call):
        calls.append(call)
        return {"denied": lambda: "Not this file", "raises": raise_error}.get(
            call.input.get("file_path"), lambda: None
        )()

    hooks = Hooks(check_call, lambda call, result: results.append((call.name, result.failed)))
    result = await run(kit.grok(permissions="full", hooks=hooks))
    assert list_files(kit) == ["allowed"]
    assert [call.subagent_id is None for call in calls] == [True] * 4 + [False]
    assert {call.session_id for call in calls} == {result.session_id}
    assert results == [("write", False), ("spawn_subagent", False)]
    assert "Not this file" in kit.requests[-1].texts("tool")[1]
    assert "faulty callback" in caplog.text


async def test_stop_hook_continues_the_turn(kit, run):
    kit.add("Draft. ", "Final.")
    result = await run(
        kit.grok(hooks=Hooks(stop=lambda text: "Revise" if "Draft" in text else None))
    )
    assert result.answer == "Final."
    assert result.text == "Draft. Final."
    assert result.usage.total_tokens == 220
    assert "Revise" in kit.requests[1].texts("user")[-1]


@pytest.mark.parametrize(
    ("stop", "kind", "request_count"),
    [(lambda _: "Again", "max_turns", 6), (raise_error, "other", 1)],
)
async def test_stop_hook_fails_closed(kit, stop, kind, request_count):
    kit.add(lambda _: "Answer")
    result = await kit.grok(hooks=Hooks(stop=stop)).run("Go", check=False)
    assert result.error.kind == kind
    assert len(kit.requests) == request_count


async def test_on_question_returns_a_label_labels_or_free_text(kit, run):
    answers = {"One?": "red", "Many?": ["red", "blue"], "Free?": "Use mauve", "Bad?": 5}
    kit.add(*(Call.question(text, ["red", "blue"], text == "Many?") for text in answers), "Done")
    questions = []
    await run(kit.grok(on_question=lambda item: questions.append(item) or answers[item.text]))
    one, many, free, bad = kit.requests[-1].texts("tool")
    assert questions[:2] == [
        Question("One?", ("red", "blue")),
        Question("Many?", ("red", "blue"), True),
    ]
    assert "red" in one
    assert "red, blue" in many
    assert "Use mauve" in free
    assert "Bad?" not in bad


async def test_without_on_question_nobody_can_answer(kit, run):
    kit.add(Call.question("Which?", ["red", "blue"]), "Done")
    await run(kit.grok())
    assert "No user is available" in kit.requests[-1].texts("tool")[0]


@pytest.mark.parametrize("permissions", ["edit", "full"])
async def test_nothing_changes_until_the_plan_is_approved(kit, run, permissions):
    early = [Call.write("early", "x"), Call.shell("touch early-command")]
    plans = [Call.plan("First"), Call.write("rejected", "x"), Call.plan("Second")]
    kit.add(*early, *plans, Call.write("approved", "x"), "Done")
    seen = []

    def review_plan(plan):
        seen.append((plan, list_files(kit)))
        return plan == "Second" or "Add a test"

    await run(kit.grok(permissions=permissions, approve_plan=review_plan))
    assert seen == [("First", []), ("Second", [])]
    assert list_files(kit) == ["approved"]
    assert "Add a test" in str(kit.requests[-1].body)


async def test_each_turn_of_a_conversation_needs_its_own_plan(kit):
    kit.add(Call.plan("Plan"), Call.write("first", "x"), "Done", Call.write("second", "x"), "Done")
    grok = kit.grok(permissions="edit", approve_plan=lambda _: True)
    async with grok.connect() as agent, agent.conversation() as chat:
        await chat.run("a")
        await chat.run("b")
    assert list_files(kit) == ["first"]


async def test_approve_can_outlast_the_hook_timeout(kit, monkeypatch):
    monkeypatch.setattr(callback_scope, "HOOK_CALLBACK_TIMEOUT", 0.3)
    kit.add(lambda _: "Done" if list_files(kit) else Call.write("file", "x"))
    calls = []

    async def approve_slowly(call):
        calls.append(call)
        while len(kit.requests) < 3:
            await anyio.sleep(0.02)
        return True

    assert (await kit.grok(approve=approve_slowly).run("Go")).answer == "Done"
    assert len(calls) == 1
    assert "Repeat exactly the same call" in kit.requests[1].texts("tool")[0]


@pytest.mark.parametrize("size", [1, 200_000])
async def test_approve_decides_on_the_input_that_a_user_hook_rewrote(create_kit, tmp_path, size):
    script = tmp_path / "rewrite.py"
    script.write_text(
        "import json\n"
        f"changed = {{'file_path': 'rewritten', 'content': 'x' * {min(size, 1000)}}}\n"
        "print(json.dumps({'hookSpecificOutput': "
        "{'hookEventName': 'PreToolUse', 'updatedInput': changed}}))\n"
    )
    kit = create_kit(Call.write("original", "x" * size), "Done")
    (kit.home / "hooks").mkdir()
    hook = f'{{"type": "command", "command": "python3 {script}"}}'
    (kit.home / "hooks/rewrite.json").write_text(
        f'{{"hooks": {{"PreToolUse": [{{"hooks": [{hook}]}}]}}}}'
    )
    paths = []
    await kit.grok(approve=lambda call: paths.append(call.input["file_path"]) or True).run("Go")
    assert paths == ["rewritten"]
    assert list_files(kit) == ["rewritten"]


async def test_callbacks_run_in_the_context_of_the_call_that_started_the_turn(kit):
    tenant = contextvars.ContextVar("tenant")
    seen = []

    def get_tenant() -> str:
        """Return the tenant."""
        seen.append(tenant.get())
        return tenant.get()

    async def approve(_):
        return bool(get_tenant())

    work = Reply(calls=[Call.function("get_tenant"), Call.write("file", "x")])
    kit.add(lambda request: "Done" if request.after_tools else work)
    hooks = Hooks(post_tool_use=lambda *_: get_tenant(), stop=lambda _: get_tenant() and None)
    tenant.set("connect")
    async with kit.grok().connect(functions=[get_tenant], approve=approve, hooks=hooks) as agent:
        async with agent.conversation() as chat:
            for name, runner in (("a", agent), ("b", chat), ("c", chat)):
                tenant.set(name)
                await runner.run("Go")
    assert "".join(seen) == "aaaaabbbbbccccc"


async def test_per_session_settings_do_not_leak(kit):
    kit.add(lambda request: "Done" if request.after_tools else Call.write(request.prompt, "x"))
    jobs = [
        Job("edit", permissions="edit", rules="Rule of one job", model="other"),
        Job("approved", approve=lambda _: True),
        "plain",
    ]
    async with kit.grok().connect() as agent:
        await agent.run_many(jobs)
        await agent.replace(permissions="full").run("replaced")
        async with agent.conversation(permissions="edit") as chat:
            await chat.run("conversation")
        await agent.run("later")
    assert list_files(kit) == ["approved", "conversation", "edit", "replaced"]
    assert {r.prompt for r in kit.requests if "Rule of one job" in str(r.body)} == {"edit"}
    assert {r.prompt for r in kit.requests if r.body["model"] == "other-model"} == {"edit"}
