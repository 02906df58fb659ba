import contextlib
import json
import shutil
import subprocess
import sys
import uuid

import pytest
from temporalio.client import Client, WorkflowFailureError

from grokstream.integrations.temporal import GrokRequest
from tests.integrations.temporal.worker import create_worker
from tests.integrations.temporal.workflows import RunRequest
from tests.support import ROOT, find_free_port, skip_or_fail
from tests.workspace.git_support import create_repository


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not (temporal := shutil.which("temporal")):
        skip_or_fail("There is no `temporal` on PATH: conda-forge's temporalio-cli has it")
    port = find_free_port()
    argv = [temporal, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(tmp_path_factory.mktemp("temporal"))}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE) as server:
        try:
            assert any(b"Server:" in line for line in server.stdout)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


class TaskQueue:
    """A new task queue. `handle` is the workflow that was started last."""

    def __init__(self, address, client):
        self.address, self.client, self.name = address, client, str(uuid.uuid4())

    def create_worker(self, grok, **options):
        return create_worker(self.client, self.name, grok, **options)

    @contextlib.contextmanager
    def start_worker_process(self, kit, storage, **settings):
        argv = [sys.executable, "-m", "tests.integrations.temporal.worker"]
        argv += [self.address, self.name, json.dumps(settings), storage]
        env = {**kit.env, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(argv, env=env, cwd=kit.workspace, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"ready\n"
                yield process
            finally:
                process.kill()

    async def start_workflow(self, definition, *arguments):
        self.handle = await self.client.start_workflow(
            definition.run, args=arguments, id=str(uuid.uuid4()), task_queue=self.name
        )
        return self.handle

    async def start_request(self, prompt="Go", attribute_names=(), **fields):
        request = GrokRequest(prompt, **fields)
        return await self.start_workflow(RunRequest, request, list(attribute_names))

    async def get_response(self, *arguments, **fields):
        return await (await self.start_request(*arguments, **fields)).result()

    async def get_error(self, **fields):
        await self.start_request(**fields)
        return await self.wait_for_error()

    async def wait_for_error(self):
        with pytest.raises(WorkflowFailureError) as caught:
            await self.handle.result()
        self.workflow_error = caught.value
        return caught.value.cause.cause or caught.value.cause


@pytest.fixture
def create_queue(address):
    async def connect_queue(**options):
        return TaskQueue(address, await Client.connect(address, **options))

    return connect_queue


@pytest.fixture
async def queue(create_queue):
    return await create_queue()


@pytest.fixture
def repository(kit):
    return create_repository(kit.workspace, {"value": "0\n"})
