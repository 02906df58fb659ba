"""Plan and fix on Temporal, and print the verified patch.

Usage, in a git repository: python temporal_jobs.py ADDRESS STORAGE TASK CHECK_COMMAND

For brevity, one process runs the client and both workers.
"""

import asyncio
import sys
import uuid

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from grokstream import Grok
    from grokstream.integrations.temporal import GrokRequest, GrokResponse, grok_activity, run_grok


@workflow.defn
class PlanThenFix:
    @workflow.run
    async def run(self, task: str) -> GrokResponse:
        plan = await run_grok(GrokRequest(f"Plan this: {task}", capture=True))
        request = GrokRequest("Implement it.", resume=plan.snapshot, worktree=True, max_cost_usd=2)
        return await run_grok(request, task_queue="fix")


async def main(address, storage, task, check_command):
    client = await Client.connect(address)
    plan_activity = grok_activity(Grok(), storage=storage)
    fix_activity = grok_activity(Grok(permissions="execute", verify=check_command), storage=storage)
    async with (
        Worker(client, task_queue="plan", workflows=[PlanThenFix], activities=[plan_activity]),
        Worker(client, task_queue="fix", activities=[fix_activity]),
    ):
        response = await client.execute_workflow(
            PlanThenFix.run, task, id=str(uuid.uuid4()), task_queue="plan"
        )
    sys.stdout.buffer.write((await response.load(storage)).changes.patch)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
