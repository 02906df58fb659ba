"""`endpoint` against a real model server. Run it with `nox -s llama`."""

import subprocess
import urllib.request

import pytest

from grokstream import Endpoint
from grokstream.testing import Scripted
from tests.support import ROOT, VERSIONS, find_free_port, get_cli_path, wait_until_sync
from tools.llama.convert import convert_model

CACHE_DIRECTORY = ROOT / ".cache" / "llama"
SERVER_KEY = "dummy-llama-key"


@pytest.fixture(scope="module")
def endpoint():
    if not (model_path := CACHE_DIRECTORY / "smollm2.gguf").exists():
        convert_model(model_path)
    port = find_free_port()
    argv = [CACHE_DIRECTORY / "server/bin/llama-server", "--model", model_path, "--log-disable"]
    argv += ["--host", "127.0.0.1", "--port", str(port), "--api-key", SERVER_KEY]
    argv += ["--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--temp", "0"]
    with subprocess.Popen(argv) as server:
        try:
            assert wait_until_sync(lambda: is_healthy(port), 60)
            yield Endpoint(f"http://127.0.0.1:{port}/v1", "smollm2", "LLAMA_KEY")
        finally:
            server.kill()


def is_healthy(port):
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
    except urllib.error.HTTPError as response:
        response.close()
        return False
    except OSError:
        return False
    return True


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=VERSIONS)
def grok(request, endpoint):
    """The kit has no script: it replaces xAI's servers, which must receive no model request."""
    with Scripted(executable=get_cli_path(request.param), backend="responses") as kit:
        settings = {"tools": [], "system_prompt": "Answer in one sentence.", "timeout": 100}
        yield kit.grok(endpoint=endpoint, env={"LLAMA_KEY": SERVER_KEY}, **settings)
    assert kit.requests + kit.side_requests == []


async def test_one_shot_and_warm_runs_answer(grok):
    prompt = "What is the capital of France?"
    async with grok.connect() as agent:
        results = [await grok.run(prompt), await agent.run(prompt)]
    for result in results:
        assert "Paris" in result.answer
        assert result.usage.output_tokens > 0
        assert result.usage.cost_usd is None


async def test_wrong_key_fails_as_auth(grok):
    result = await grok.replace(env={"LLAMA_KEY": "wrong-key"}).run("Hello", check=False)
    assert result.error.kind == "auth"


async def test_long_prompt_fails_as_context_length(grok):
    result = await grok.run("word " * 4000, check=False)
    assert result.error.kind == "context_length"
