"""The workflows of the tests. Temporal's sandbox imports this module."""

from dataclasses import dataclass
from datetime import timedelta

import msgspec
import pydantic
from temporalio import workflow
from temporalio.common import RetryPolicy

from grokstream import Changes
from grokstream.integrations.temporal import GrokRequest, GrokResponse, run_grok

OPTIONS = {
    "heartbeat_timeout": timedelta(seconds=5),
    "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3),
}


@dataclass
class Plan:
    steps: list[str]


class StructNode(msgspec.Struct):
    children: list[StructNode]


class ModelNode(pydantic.BaseModel):
    children: list[ModelNode]


@workflow.defn
class RunWithSchemaTypes:
    @workflow.run
    async def run(self) -> list[GrokResponse]:
        return [await run_grok(GrokRequest("Go", schema=node)) for node in (StructNode, ModelNode)]


@workflow.defn
class RunRequest:
    @workflow.run
    async def run(self, request: GrokRequest, attribute_names: list[str]) -> GrokResponse:
        response = await run_grok(request, **OPTIONS)
        workflow.upsert_memo({name: repr(getattr(response, name)) for name in attribute_names})
        return response


@workflow.defn
class RunWithSlowHeartbeat:
    @workflow.run
    async def run(self, request: GrokRequest) -> GrokResponse:
        return await run_grok(request, heartbeat_timeout=timedelta(minutes=5))


@workflow.defn
class PlanAndFixOnTwoQueues:
    @workflow.run
    async def run(self, fix_queue: str) -> GrokResponse:
        request = GrokRequest("Plan", schema=Plan, worktree=True, capture=True)
        plan = await run_grok(request, **OPTIONS)
        request = GrokRequest(
            plan.value["steps"][0],
            worktree=True,
            resume=plan.snapshot,
            initial_changes=plan.changes,
            max_cost_usd=1,
            capture=True,
        )
        return await run_grok(request, task_queue=fix_queue, **OPTIONS)


@workflow.defn
class SendLargePatch:
    @workflow.run
    async def run(self) -> None:
        changes = Changes(b"x" * 2_000_000, (), None)
        await run_grok(GrokRequest("Go", worktree=True, initial_changes=changes))


@workflow.defn
class PlanThenFix:
    """The workflow of `fixtures/temporal/history.json`."""

    @workflow.run
    async def run(self) -> GrokResponse:
        request = GrokRequest("Plan", workspace=".", schema={"type": "object"}, capture=True)
        plan = await run_grok(request)
        assert plan.value == {"step_count": 2}
        return await run_grok(GrokRequest("Fix", resume=plan.snapshot, idempotent=True))


WORKFLOWS = [
    RunRequest,
    RunWithSchemaTypes,
    RunWithSlowHeartbeat,
    PlanAndFixOnTwoQueues,
    SendLargePatch,
]
