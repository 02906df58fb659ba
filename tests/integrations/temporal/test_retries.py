import contextlib
import dataclasses

import anyio
import msgspec
import psutil
import pytest
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec, WithSerializationContext
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from grokstream import Bubblewrap, Hooks, Usage, Verification
from grokstream.integrations.temporal import GrokRequest, GrokResponse, grok_activity
from grokstream.testing import Call, Reply, Tokens
from tests.integrations.temporal.workflows import PlanAndFixOnTwoQueues, RunWithSlowHeartbeat
from tests.support import find_sleep_processes, wait_until, wait_until_sync
from tests.workspace.git_support import get_statuses, read_state, run_shell

SERVER_ERROR = Reply("Overloaded", status=500)
WRITE = Call.write("x", "x")


def create_reply(step, cents=10):
    usage = Tokens(cost_ticks=cents * 10**8)
    return Reply(step, usage=usage) if isinstance(step, str) else Reply(calls=[step], usage=usage)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


async def kill_worker_during_sleep(process, sleep_marker):
    await wait_until(lambda: find_sleep_processes(sleep_marker), 60)
    await anyio.sleep(0.5)  # The activity polls the cost every 0.1 s.
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert wait_until_sync(lambda: not any(map(is_running, descendants)), 5)
    assert not find_sleep_processes(sleep_marker)


@pytest.mark.parametrize(
    ("permissions", "fields", "script", "kind"),
    [
        ("read", {}, [Reply(status=401)], "auth"),
        ("read", {}, [Reply("No credits", status=402)], "quota"),
        ("read", {}, [Reply("The maximum prompt length is 500000", status=400)], "context_length"),
        ("read", {"max_cost_usd": 0.1}, [create_reply(Call.read("x"))], "budget"),
        ("read", {"max_cost_usd": 1}, [Call.read("x")], "budget"),  # The reply has no cost.
        ("rules", {"idempotent": True}, [WRITE], "permission"),
        ("read", {"schema": int}, ['"three"'], "schema"),
        ("edit", {}, [WRITE, SERVER_ERROR], "server"),
        ("edit", {}, [Reply(status=400)], "other"),
    ],
)
async def test_a_failure_is_not_retried(queue, kit, permissions, fields, script, kind):
    kit.add(*script)
    async with queue.create_worker(kit.grok(permissions=permissions)):
        error = await queue.get_error(**fields)
    assert error.type == kind
    assert error.non_retryable
    assert len(kit.requests) == len(script)
    assert (await kit.grok().capture(error.details[0]["session_id"])).messages[0].text == "Go"


@pytest.mark.parametrize(
    ("permissions", "fields", "script"),
    [
        ("read", {}, [Reply(status=400)]),
        ("edit", {}, [Call.read("x"), SERVER_ERROR, SERVER_ERROR]),
        ("edit", {"idempotent": True}, [WRITE, SERVER_ERROR]),
        ("edit", {"worktree": True}, [WRITE, SERVER_ERROR]),
    ],
)
async def test_a_failure_is_retried(queue, kit, repository, permissions, fields, script):
    kit.add(*script, "Done.")
    async with queue.create_worker(kit.grok(permissions=permissions)):
        response = await queue.get_response(**fields)
    assert response.answer == "Done."
    assert response.changes is None or response.changes.files == ()


async def test_a_server_error_after_an_unconfined_check_is_not_retried(queue, kit):
    kit.add("Done.", SERVER_ERROR)
    async with queue.create_worker(kit.grok(verify=lambda _: "Wrong")):
        error = await queue.get_error()
    assert error.type == "server"
    assert error.non_retryable


def get_port() -> int:
    """Return a port."""
    return 1


async def run_after_interruption(grok, details=(), **fields):
    environment = ActivityEnvironment()
    environment.info = dataclasses.replace(environment.info, attempt=2, heartbeat_details=details)
    return await environment.run(grok_activity(grok), GrokRequest("Go", **fields))


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({"worktree": False}, 'permissions="execute"'),
        ({"permissions": "full"}, 'permissions="full"'),
        ({"permissions": "rules"}, 'permissions="rules"'),
        ({"functions": [get_port]}, "functions"),
        ({"permissions": "read", "worktree": False, "functions": [get_port]}, "functions"),
        ({"mcp_servers": {"tracker": {"command": "true"}}}, "mcp_servers"),
        ({"approve": lambda _: True}, "approve"),
        ({"trust_workspace": True}, "trust_workspace"),
        ({"verify": lambda _: True}, "verify"),
        ({"permissions": "read", "worktree": False, "verify": "true"}, "verify"),
        ({"executor": lambda command, _: ["sh", "-c", command]}, "executor"),
        ({"executor": Bubblewrap(network=True)}, "executor.network"),
        ({"executor": Bubblewrap(write_paths=["cache"])}, "executor.write_paths"),
        (
            {"permissions": "edit", "verify": "true", "executor": Bubblewrap(network=True)},
            "executor.network",
        ),
    ],
)
async def test_a_setting_with_side_effects_prevents_a_retry(kit, settings, expected_name):
    grok = kit.grok(**{"permissions": "execute", "worktree": True, **settings})
    with pytest.raises(ApplicationError, match=f"through `{expected_name}`\\.") as caught:
        await run_after_interruption(grok)
    assert caught.value.type == "interrupted"
    assert caught.value.non_retryable


async def test_an_unused_executor_and_hooks_do_not_prevent_a_retry(kit, repository):
    kit.add("Done.")
    settings = {"executor": Bubblewrap(network=True), "hooks": Hooks(stop=lambda _: None)}
    grok = kit.grok(permissions="edit", worktree=True, **settings)
    assert (await run_after_interruption(grok)).answer == "Done."


@pytest.mark.parametrize("idempotent", [False, True])
async def test_an_unconfined_run_is_retried_after_a_kill_only_if_idempotent(
    queue, kit, sleep_marker, tmp_path, idempotent
):
    kit.add(Call.shell(f"sleep {sleep_marker}"), "Done.")
    with queue.start_worker_process(kit, tmp_path, permissions="full") as process:
        handle = await queue.start_request(idempotent=idempotent)
        await kill_worker_during_sleep(process, sleep_marker)
    async with queue.create_worker(kit.grok(permissions="full")):
        if idempotent:
            assert (await handle.result()).answer == "Done."
        else:
            assert (await queue.wait_for_error()).type == "interrupted"
    assert len(kit.requests) == 1 + idempotent


async def test_three_workers_produce_one_verified_patch_although_one_is_killed(
    create_queue, create_kit, kit, repository, sleep_marker, tmp_path
):
    kit.add(Call.write("PLAN.md", "Set 2"), '{"steps": ["Set the value"]}')
    killed_script = [Call.write("partial", "x"), Call.shell(f"sleep {sleep_marker}")]
    final_script = [Call.write("value", "1\n"), "Wrong.", Call.shell("echo 2 > value"), "Fixed."]
    killed_kit = create_kit(*map(create_reply, killed_script))
    final_kit = create_kit(*map(create_reply, final_script))
    for clone_kit in (killed_kit, final_kit):
        run_shell(clone_kit.workspace, f"git clone -q {repository} .")
    workspaces = [repository, killed_kit.workspace, final_kit.workspace]
    states = list(map(read_state, workspaces))
    plan_queue, fix_queue = await create_queue(), await create_queue()
    settings = {"permissions": "execute", "verify": "grep -q 2 value && grep -q 2 PLAN.md"}

    async with plan_queue.create_worker(kit.grok(permissions="edit"), storage=tmp_path):
        with fix_queue.start_worker_process(killed_kit, tmp_path, **settings) as process:
            handle = await plan_queue.start_workflow(PlanAndFixOnTwoQueues, fix_queue.name)
            await kill_worker_during_sleep(process, sleep_marker)
        async with fix_queue.create_worker(final_kit.grok(**settings), storage=tmp_path):
            response = await handle.result()

    assert response.verification == Verification(True, 2, "")
    assert get_statuses(response.changes) == {"PLAN.md": "added", "value": "modified"}
    assert response.usage.cost_usd == 0.4
    assert response.cumulative_usage.cost_usd == 0.6
    assert (tmp_path / response.snapshot).exists()
    assert '{"steps": ["Set the value"]}' in final_kit.requests[0].texts("assistant")
    assert final_kit.requests[0].texts("user").count("Set the value") == 1
    assert list(map(read_state, workspaces)) == states
    await response.changes.apply(repository)
    assert (repository / "value").read_text() == "2\n"


async def test_the_cost_limit_covers_all_attempts(queue, kit):
    reads = [create_reply(Call.read(f"file{index}")) for index in range(4)]
    kit.add(reads[0], SERVER_ERROR, reads[1], SERVER_ERROR, *reads[2:])
    async with queue.create_worker(kit.grok(), throttle_seconds=60):
        error = await queue.get_error(max_cost_usd=0.4)
    assert error.type == "budget"
    assert "`max_cost_usd` is $0.4, and the cost of all attempts is $0.4." in error.message
    assert len(kit.requests) == 6
    assert GrokResponse.from_error(error).cumulative_usage.cost_usd == 0.4


@pytest.mark.parametrize(("cost_usd", "expected_cost"), [(0.5, "$0.5"), (None, "unknown")])
async def test_a_retry_without_remaining_budget_starts_no_run(kit, cost_usd, expected_cost):
    usage = msgspec.to_builtins(Usage(1, 0, 0, 1, 2, cost_usd=cost_usd))
    with pytest.raises(ApplicationError) as caught:
        await run_after_interruption(kit.grok(), [{"usage": usage}], max_cost_usd=0.5)
    assert caught.value.type == "budget"
    assert caught.value.message.endswith(f"all attempts is {expected_cost}.")
    assert kit.requests == []


class ContextCodec(PayloadCodec, WithSerializationContext):
    """Labels each payload with its workflow, as encryption with per-workflow keys does."""

    def __init__(self, key=b""):
        self.key = key

    def with_context(self, context):
        return ContextCodec(context.workflow_id.encode())

    async def encode(self, payloads):
        metadata = {"key": self.key}
        return [Payload(metadata=metadata, data=item.SerializeToString()) for item in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data) for payload in payloads]


async def test_the_cost_bypasses_heartbeat_throttling_but_not_the_codec(create_queue, kit):
    queue = await create_queue(data_converter=DataConverter(payload_codec=ContextCodec()))
    kit.add(create_reply(Call.read("x")), Reply("Never sent", delay=300))
    async with queue.create_worker(kit.grok(), throttle_seconds=300):
        handle = await queue.start_workflow(RunWithSlowHeartbeat, GrokRequest("Go", max_cost_usd=1))
        payloads = []
        with anyio.fail_after(30):
            while not payloads or b'"cost_usd":0.1' not in payloads[0].data:
                await anyio.sleep(0.05)
                activities = (await handle.describe()).raw_description.pending_activities
                payloads = activities and activities[0].heartbeat_details.payloads
    assert payloads[0].metadata["key"] == handle.id.encode()
