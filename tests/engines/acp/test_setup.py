import socket
import subprocess
import sys

import pytest

from grokstream import Grok
from grokstream.testing import Call
from tests.support import find_free_port, wait_until

SERVER = """
import os, sys
from mcp.server import MCPServer

server = MCPServer("test")

@server.tool()
def greet(name: str) -> str:
    return f"{os.environ.get('GREETING', 'Hello')} {name}"

if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
"""


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


async def test_stdio_and_http_servers_belong_to_one_session(kit):
    port = find_free_port()
    servers = {
        "local": {"command": sys.executable, "args": ["-c", SERVER], "env": {"GREETING": "Ahoy"}},
        "remote": {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"},
    }
    calls = [Call.mcp("local", "greet", name="Ada"), Call.mcp("remote", "greet", name="Bo")]
    kit.add(*calls, "Done", calls[0], "Done")
    argv = [sys.executable, "-c", SERVER, str(port)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            await wait_until(lambda: is_listening(port), 60)
            async with kit.grok().connect() as agent:
                await agent.replace(mcp_servers=servers, tools=[]).run("Go")
                await agent.run("Go")
        finally:
            server.kill()
    local, remote = kit.requests[2].texts("tool")
    assert "Ahoy Ada" in local
    assert "Hello Bo" in remote
    assert "Ahoy" not in str(kit.requests[-1].body)


@pytest.mark.parametrize("how", ["missing", "exits", "refuses"])
async def test_a_server_that_does_not_start_fails_the_run(kit, how):
    server = {
        "missing": {"command": "/no/such/server"},
        "exits": {"command": "false"},
        "refuses": {"url": f"http://127.0.0.1:{find_free_port()}/mcp"},
    }[how]
    result = await kit.grok(mcp_servers={"broken": server}).run("Go", check=False)
    assert result.error.kind == "config"
    assert "mcp_servers['broken']" in result.error.message
    assert kit.requests == []


def test_repr_hides_the_env_and_headers_of_a_server():
    servers = {
        "a": {"command": "a", "env": {"TOKEN": "secret"}},
        "b": {"url": "http://127.0.0.1/mcp", "headers": {"Authorization": "secret"}},
    }
    grok = Grok(mcp_servers=servers)
    assert "secret" not in f"{grok!r} {grok.mcp_servers['a']!r} {dict(grok.mcp_servers['b'])!r}"


async def test_skills_belong_to_one_session_and_are_readable(kit, tmp_path):
    for path in (tmp_path / "all/brew", tmp_path / "single"):
        path.mkdir(parents=True)
        header = f"---\nname: {path.name}\ndescription: How to {path.name} tea\n---\n"
        (path / "SKILL.md").write_text(f"{header}Use 80 degrees.")

    def read_skill(request):
        words = str(request.body).replace("\\n", " ").split()
        return Call.read(next(word for word in words if word.endswith("brew/SKILL.md")))

    kit.add(lambda request: read_skill(request) if len(kit.requests) == 1 else "Done")
    async with kit.grok().connect() as agent:
        await agent.replace(skills=[tmp_path / "all", tmp_path / "single"]).run("Go")
        await agent.run("Go")
        with pytest.raises(ValueError, match="has no SKILL"):
            await agent.replace(skills=[tmp_path / "missing"]).run("Go")
    assert "How to brew tea" in str(kit.requests[0].body)
    assert "How to single tea" in str(kit.requests[0].body)
    assert "Use 80 degrees." in kit.requests[1].texts("tool")[0]
    assert "tea" not in " ".join(kit.requests[2].texts("user")).split()
