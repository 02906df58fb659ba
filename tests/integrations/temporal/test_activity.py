import importlib
import random
import re

import anyio
import pytest
from temporalio.exceptions import CancelledError
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from grokstream import Budget, Changes, Grok
from grokstream.integrations.temporal import GrokResponse, grok_activity
from grokstream.testing import Call, Replay, Reply, Tokens
from tests.integrations.temporal.workflows import SendLargePatch
from tests.support import (
    ROOT,
    end,
    find_sleep_processes,
    run_example,
    text,
    wait_until,
    wait_until_sync,
)
from tests.workspace.git_support import get_statuses, read_state

CENT = Tokens(cost_ticks=10**8)


async def test_a_response_reaches_the_workflow_and_no_setting_enters_the_history(queue, kit):
    (kit.workspace / "repo").mkdir()
    kit.add(Reply("Writing.", [Call.write("new", "x")]), '{"n": 1}')
    grok = kit.grok(permissions="edit", rules="Be terse")
    # Without passthrough, the sandbox itself imports grokstream.
    options = {"root": kit.workspace, "restrictions": SandboxRestrictions.default}
    async with queue.create_worker(grok, **options):
        response = await queue.get_response(
            workspace="repo", schema={"type": "object"}, attribute_names=["value", "usage"]
        )
    assert response.value == {"n": 1}
    assert response.text == 'Writing.{"n": 1}'
    assert response.text_verified
    assert response.usage.total_tokens == 220
    assert response.changes is None
    assert (kit.workspace / "repo" / "new").exists()
    memo = await (await queue.handle.describe()).memo()
    assert memo == {"value": repr(response.value), "usage": repr(response.usage)}
    events = (await queue.handle.fetch_history()).events
    history = b"".join(event.SerializeToString() for event in events)
    assert b'"repo"' in history
    for setting in (kit.env["XAI_API_KEY"], "Be terse", str(kit.workspace), str(kit.home)):
        assert setting.encode() not in history


async def test_invalid_requests_fail_before_any_model_request(queue, kit, repository, tmp_path):
    (repository / "link").symlink_to(tmp_path)
    missing_name = "0" * 32
    conflicting_changes = Changes(
        b"diff --git a/value b/value\n--- a/value\n+++ b/value\n@@ -1 +1 @@\n-7\n+8\n", (), None
    )
    workspaces = ("..", "link", str(tmp_path), "missing", "a\0b")
    cases_with_directories = [
        *(({"workspace": name}, "config", "") for name in workspaces),
        ({"resume": "../x.groksession"}, "config", "not the name"),
        ({"fork": f"{missing_name}.groksession"}, "session", "cannot be read"),
        ({"initial_changes": "../x.json"}, "config", "not the name"),
        ({"initial_changes": f"{missing_name}.json"}, "storage", "`initial_changes`"),
        ({"initial_changes": conflicting_changes}, "config", "needs `worktree=True`"),
        ({"initial_changes": conflicting_changes, "worktree": True}, "conflict", "value"),
        ({"max_cost_usd": 0}, "config", "`max_cost_usd` must be positive"),
    ]
    cases_without_directories = [
        ({"workspace": "."}, "config", "no `root`"),
        ({"capture": True}, "config", "`capture` needs a worker with `storage`"),
        ({"max_cost_usd": 1}, "config", "the worker's `budget`"),
    ]
    for grok, options, cases in (
        (kit.grok(), {"root": repository, "storage": tmp_path}, cases_with_directories),
        (kit.grok(budget=Budget(cost_usd=5)), {}, cases_without_directories),
    ):
        async with queue.create_worker(grok, **options):
            for fields, expected_type, expected_text in cases:
                error = await queue.get_error(**fields)
                assert error.type == expected_type, fields
                assert expected_text in error.message
                assert error.non_retryable
    assert kit.requests == []
    assert GrokResponse.from_error(error) is None


def test_storage_must_be_a_directory(tmp_path):
    with pytest.raises(ValueError, match="`storage` is not a directory"):
        grok_activity(Grok(), storage=tmp_path / "missing")


@pytest.mark.parametrize("protocol", ["headless", "acp"])
async def test_text_that_the_cli_discarded_is_not_in_the_response(queue, kit, protocol):
    kit.add(Reply("Discarded", drop=True), "Final.")
    async with queue.create_worker(kit.grok(permissions="edit", protocol=protocol)):
        response = await queue.get_response()
    assert response.text == "Final."
    assert len(kit.requests) == 2


async def test_a_silent_run_heartbeats_and_cancellation_stops_its_tools(queue, kit, sleep_marker):
    kit.add(Call.shell(f"sleep {sleep_marker}"))
    async with queue.create_worker(kit.grok(permissions="full")):
        handle = await queue.start_request()
        await wait_until(lambda: find_sleep_processes(sleep_marker), 30)
        await anyio.sleep(6)  # This exceeds the heartbeat timeout.
        assert find_sleep_processes(sleep_marker)
        await handle.cancel()
        assert isinstance(await queue.wait_for_error(), CancelledError)
        assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker), 1)


async def test_a_conversation_moves_between_workers_and_survives_a_retry(
    queue, create_kit, tmp_path
):
    first_kit, second_kit = create_kit("One.", Reply(status=500), "Three."), create_kit("Two.")
    snapshot = None
    for kit, prompt in ((first_kit, "First"), (second_kit, "Second"), (first_kit, "Third")):
        async with queue.create_worker(kit.grok(), storage=tmp_path):
            snapshot = (await queue.get_response(prompt, capture=True, resume=snapshot)).snapshot
    assert first_kit.requests[-1].texts("assistant") == ["One.", "Two."]
    assert first_kit.requests[-1].texts("user").count("Third") == 1


async def test_a_large_result_needs_storage(queue, tmp_path):
    answer = "鹭" * 400_000  # 1.2 MB in UTF-8, and 2.4 MB with the converter's escapes.
    with Replay([text(answer), end()]) as replay:
        async with queue.create_worker(replay.grok()):
            overflow_error = await queue.get_error()
        async with queue.create_worker(replay.grok(), storage=tmp_path):
            response = await queue.get_response()
            access_error = await queue.get_error(attribute_names=["answer"])
    assert overflow_error.type == "overflow"
    assert "Give the worker `storage`" in overflow_error.message
    assert "response.load(storage)" in access_error.message
    assert (await response.load(tmp_path)).answer == answer
    assert (tmp_path / response.stored).stat().st_mode & 0o777 == 0o600


async def test_a_large_patch_passes_through_storage(queue, kit, repository, tmp_path):
    data = random.Random(0).randbytes(2_500_000)
    (repository / ".git" / "info" / "exclude").write_text("source\n")
    (repository / "source").write_bytes(data)
    copy_call = Call.shell("cp source large")
    kit.add(copy_call, "Copied.", Call.write("small", "x"), "Done.", "Unchanged.", copy_call, ".")
    grok, state = kit.grok(permissions="execute", worktree=True), read_state(repository)
    async with queue.create_worker(grok, storage=tmp_path):
        first = await queue.get_response(attribute_names=["answer"])
        second = await queue.get_response(initial_changes=first)
        access_error = await queue.get_error(initial_changes=second, attribute_names=["changes"])
    async with queue.create_worker(grok):
        overflow_error = await queue.get_error()
        await queue.start_workflow(SendLargePatch)
        request_error = await queue.wait_for_error()
    assert "pass the response itself" in access_error.message
    assert overflow_error.type == "overflow"
    assert "`initial_changes`, the request has 2.7 MB" in request_error.message
    assert read_state(repository) == state
    changes = (await second.load(tmp_path)).changes
    assert get_statuses(changes) == {"large": "added", "small": "added"}
    await changes.apply(repository)
    assert (repository / "large").read_bytes() == data


async def test_a_failed_verification_keeps_its_changes(queue, kit, repository):
    kit.add(Call.write("value", "1\n"), "Wrong.", Call.edit("value", "1", "2"), "Right.")
    grok = kit.grok(permissions="edit", worktree=True, verify="grep 2 value", max_attempts=1)
    async with queue.create_worker(grok):
        error = await queue.get_error()
        partial_response = GrokResponse.from_error(queue.workflow_error)
        response = await queue.get_response(initial_changes=partial_response)
    assert error.type == "verification"
    assert error.non_retryable
    assert not partial_response.verification.passed
    assert partial_response.answer == "Wrong."
    assert b"-0\n+1\n" in partial_response.changes.patch
    assert response.verification.passed
    assert b"-0\n+2\n" in response.changes.patch


async def test_a_storage_failure_keeps_the_changes(queue, kit, repository, tmp_path):
    (storage := tmp_path / "storage").mkdir()
    kit.add(Call.write("value", "1\n"), "Done.")
    async with queue.create_worker(kit.grok(permissions="edit"), storage=storage):
        storage.rmdir()
        error = await queue.get_error(worktree=True, capture=True)
    assert error.type == "storage"
    assert get_statuses(GrokResponse.from_error(error).changes) == {"value": "modified"}


def test_the_example_prints_a_patch(address, kit, repository, tmp_path):
    kit.add(Reply("A plan.", usage=CENT), Reply(calls=[Call.write("value", "1\n")], usage=CENT))
    kit.add(Reply("Fixed.", usage=CENT))
    arguments = (address, tmp_path, "Set the value to 1", "grep 1 value")
    process = run_example(kit, "temporal_jobs.py", *arguments)
    assert process.stdout.endswith(b"-0\n+1\n"), process.stderr
    assert kit.requests[1].texts("assistant") == ["A plan."]
    assert (repository / "value").read_text() == "0\n"


async def test_the_workflows_of_the_manual_run(
    queue, default_kit, repository, tmp_path, monkeypatch
):
    page = (ROOT / "docs" / "temporal.md").read_text()
    samples = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    source = "\n".join(samples).replace("make test", "grep 2 value")
    source = source.replace('"fix"', repr(queue.name))
    source = source.replace("[Fix]", "[Fix, PlanThenFix, FixWithSecondRun]")
    (tmp_path / "temporal_manual.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    manual, client = importlib.import_module("temporal_manual"), queue.client
    write_value = Reply(calls=[Call.write("value", "2\n")], usage=CENT)
    default_kit.add('{"steps": ["A", "B"]}', write_value, "A.", Call.write("b", ""), "B.")
    default_kit.add(Call.write("draft", ""), "One.", "Two.", "Three.", write_value, "Fixed.")
    default_kit.add(write_value, Reply("Fixed.", usage=CENT))
    plan_activity = grok_activity(Grok(), storage=tmp_path)
    async with (
        Worker(client, task_queue="plan", activities=[plan_activity]),
        manual.create_fix_worker(client, repository, tmp_path),
    ):
        planned = await (await queue.start_workflow(manual.PlanThenFix, "Go")).result()
        repeated = await (await queue.start_workflow(manual.FixWithSecondRun, "Go")).result()
        await manual.apply_fix(client, "Go", repository, tmp_path)
    assert get_statuses(planned.changes) == {"b": "added", "value": "modified"}
    assert get_statuses(repeated.changes) == {"draft": "added", "value": "modified"}
    assert (repository / "value").read_text() == "2\n"
