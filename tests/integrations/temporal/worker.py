"""A worker. As a program: ADDRESS QUEUE SETTINGS_JSON STORAGE"""

import asyncio
import json
import sys
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from grokstream import Grok
from grokstream.integrations.temporal import grok_activity
from tests.integrations.temporal.workflows import WORKFLOWS

PASSTHROUGH = SandboxRestrictions.default.with_passthrough_modules("grokstream")


def create_worker(client, queue, grok, restrictions=PASSTHROUGH, throttle_seconds=0.2, **options):
    return Worker(
        client,
        task_queue=queue,
        workflows=WORKFLOWS,
        activities=[grok_activity(grok, **options)],
        workflow_runner=SandboxedWorkflowRunner(restrictions=restrictions),
        max_cached_workflows=0,  # Otherwise a workflow waits 10 s for a worker that has exited.
        max_heartbeat_throttle_interval=timedelta(seconds=throttle_seconds),
    )


async def main(address, queue, settings_json, storage):
    client, grok = await Client.connect(address), Grok(**json.loads(settings_json))
    async with create_worker(client, queue, grok, throttle_seconds=60, storage=storage):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
