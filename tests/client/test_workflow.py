import pickle
import subprocess

import anyio
import msgspec
import pytest

from grokstream import (
    BatchError,
    Budget,
    ChangedFile,
    RunError,
    RunResult,
    SessionId,
    Text,
    TextReset,
    Verification,
)
from grokstream.testing import Call, Reply, Tokens
from tests.support import find_sleep_processes, wait_until
from tests.workspace.executor_support import require_bubblewrap


@pytest.fixture
def repository(kit):
    subprocess.run(["git", "init", "-q", kit.workspace], check=True)
    (kit.workspace / "value").write_text("0\n")
    return kit.workspace


def check_value(directory):
    value = (directory / "value").read_text().strip()
    return value == "2" or f"Expected 2, got {value}"


def write_value(value, answer="Done. "):
    return [Call.write("value", f"{value}\n"), answer]


async def test_a_failed_check_goes_back_to_the_agent(kit, run, repository):
    require_bubblewrap()
    retried = [Reply("Sec", drop=True), "Second."]
    kit.add(*write_value(1, "First. "), Call.write("value", "2\n"), *retried)
    command = "touch artifact; cat value; grep -q 2 value"
    events = []
    grok = kit.grok(permissions="edit", worktree=True, verify=command)
    result = await run(grok, on_event=events.append)
    attempts = [Verification(False, 1, "1\n"), Verification(True, 2, "2\n")]
    assert [event for event in events if isinstance(event, Verification)] == attempts
    assert next(event for event in events if isinstance(event, TextReset)).text.startswith("First")
    assert events[-2:] == [attempts[1], SessionId(result.session_id)]
    assert result.text == "First. Second."
    assert result.answer == "Second."
    assert result.verification == attempts[1]
    assert result.partial_usage.total_tokens == 440
    assert result.changes.files == (ChangedFile("value", "modified"),)
    assert kit.requests[2].prompt.endswith("\n\n1\n")
    assert "Go" in kit.requests[2].texts("user")
    assert (repository / "value").read_text() == "0\n"
    assert msgspec.json.decode(msgspec.json.encode(result), type=RunResult) == result
    assert pickle.loads(pickle.dumps(result)) == result
    await result.changes.apply(repository)
    assert (repository / "value").read_text() == "2\n"


async def test_the_last_failed_attempt_fails_the_run(kit, run, repository):
    kit.add(*write_value(1), *write_value(3))
    grok = kit.grok(permissions="edit", verify=check_value, max_attempts=2)
    with pytest.raises(RunError, match="Expected 2, got 3") as caught:
        await run(grok)
    result = caught.value.result
    assert result.error.kind == "verification"
    assert result.verification == Verification(False, 2, "Expected 2, got 3")
    assert result.usage.total_tokens == 440
    assert result.changes is None


@pytest.mark.parametrize("check", ["no-such-program", lambda _: 1 / 0, lambda _: None])
async def test_a_check_that_cannot_start_costs_no_further_attempt(kit, check):
    require_bubblewrap()
    kit.add("Done")
    result = await kit.grok(verify=check).run("Go", check=False)
    assert result.error.kind == "config"
    assert result.usage.total_tokens == 110


async def test_timeout_covers_the_check(kit, repository, sleep_marker):
    require_bubblewrap()
    kit.add(*write_value(1))
    grok = kit.grok(permissions="edit", worktree=True, verify=f"sleep {sleep_marker}", timeout=8)
    result = await grok.run("Go", check=False)
    assert result.error.kind == "timeout"
    assert result.changes.files == (ChangedFile("value", "modified"),)
    assert find_sleep_processes(sleep_marker) == []


def test_a_loop_shutdown_during_the_check_is_not_a_success(kit, anyio_backend):
    async def start_run():
        is_checking = anyio.Event()

        async def check_forever(_):
            is_checking.set()
            await anyio.sleep_forever()

        stream = await kit.grok(verify=check_forever).stream("Go").__aenter__()
        await is_checking.wait()
        return stream

    kit.add("Done")
    stream = anyio.run(start_run, backend=anyio_backend)
    anyio.run(stream.aclose, backend=anyio_backend)
    assert not stream.result.ok
    assert stream.result.error.kind == "cancelled"
    assert stream.result.text == "Done"


async def test_budget_covers_all_attempts(kit):
    kit.add(lambda _: Reply("Done", usage=Tokens(cost_ticks=10**9)))
    grok = kit.grok(verify=lambda _: "Wrong", budget=Budget(cost_usd=0.15))
    result = await grok.run("Go", check=False)
    assert result.error.kind == "budget"
    assert result.usage.cost_ticks == 2 * 10**9


async def test_background_commands_end_before_the_check(kit, sleep_marker):
    kit.add(Call.shell(f"sleep {sleep_marker}", background=True), lambda _: "Done")

    async def check_processes(_):
        await wait_until(lambda: not find_sleep_processes(sleep_marker))
        return True

    assert (await kit.grok(permissions="full", protocol="acp", verify=check_processes).run("Go")).ok


@pytest.mark.parametrize("protocol", ["headless", "acp"])
async def test_a_closed_stream_keeps_its_changes(kit, repository, protocol):
    kit.add(Call.write("value", "1\n"), Reply(["a"] * 600, delay=0.1))
    async with kit.grok(permissions="edit", worktree=True, protocol=protocol).stream(
        "Go"
    ) as stream:
        assert await anext(stream) == Text("a")
    assert stream.result.error.kind == "cancelled"
    assert stream.result.text.startswith("a")
    assert b"+1\n" in stream.result.changes.patch


async def test_a_conversation_and_its_files_continue_together(kit, repository):
    kit.add(lambda request: "Done" if request.after_tools else Call.write(request.prompt, "x"))
    grok = kit.grok(permissions="edit", worktree=True)
    async with grok.connect() as agent, agent.conversation() as chat:
        await chat.run("a")
        changes = (await chat.run("b")).changes
        snapshot = await chat.capture()
    result = await grok.run("c", resume=snapshot, initial_changes=changes)
    assert [file.path for file in result.changes.files] == ["a", "b", "c"]
    assert "a" in kit.requests[-1].texts("user")
    assert sorted(path.name for path in repository.iterdir()) == [".git", "value"]
    with pytest.raises(ValueError, match="needs `worktree=True`"):
        await kit.grok().run("Go", initial_changes=changes)


async def test_a_workspace_that_cannot_be_copied_is_refused(kit):
    with pytest.raises(ValueError, match="worktree=True"):
        await kit.grok(worktree=True).run("Go")


async def test_best_of_returns_the_first_success_and_cancels_the_rest(kit, repository):
    steps = iter([Reply("slow", delay=60), Call.write("value", "1\n"), Call.write("value", "2\n")])

    def respond(request):
        return Reply("Done", delay=0.5) if request.after_tools else next(steps)

    kit.add(respond)
    async with kit.grok(permissions="edit", verify=check_value, max_attempts=1).connect() as agent:
        with anyio.fail_after(45):
            result = await agent.run_best_of("Go")
    assert b"+2\n" in result.changes.patch
    assert result.usage is None
    assert result.partial_usage.total_tokens >= 330


async def test_best_of_with_a_key_runs_every_candidate(kit, repository):
    answers = iter(["a", "ccc", "bb"])
    kit.add(lambda _: next(answers))
    result = await kit.grok().run_best_of("Go", 3, key=lambda candidate: len(candidate.answer))
    assert result.answer == "ccc"
    assert result.usage.total_tokens == 330


@pytest.mark.parametrize("key", [lambda _: 1 / 0, lambda _: None])
async def test_best_of_with_a_faulty_key_keeps_the_candidates(kit, repository, key):
    kit.add(lambda _: "Done")
    with pytest.raises(BatchError, match="`key`") as caught:
        await kit.grok().run_best_of("Go", 2, key)
    assert [result.answer for result in caught.value.results] == ["Done", "Done"]
    assert isinstance(caught.value.__cause__, ZeroDivisionError | TypeError)


async def test_best_of_raises_if_no_candidate_can_start(kit):
    with pytest.raises(ValueError, match="worktree"):
        await kit.grok().run_best_of("Go", 2)
    assert kit.requests == []


async def test_best_of_without_a_success_fails_as_a_run_does(kit, repository):
    kit.add(lambda _: "Done")
    with pytest.raises(RunError) as caught:
        await kit.grok(verify=check_value, max_attempts=1).run_best_of("Go", 2)
    assert caught.value.result.error.kind == "verification"
    assert caught.value.result.usage.total_tokens == 220
