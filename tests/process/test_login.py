"""A run that ends during a login refresh lets the CLI save the new token, and do nothing else."""

import json
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import psutil
import pytest

from grokstream._process.scratch import ScratchDirectory
from grokstream._process.supervised import SupervisedProcess
from tests.process.support import read_all, read_line
from tests.support import find_sleep_processes, list_children, wait_until, write_cli


class Issuer(ThreadingHTTPServer):
    """An OIDC issuer that withholds its token response until `may_respond` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), IssuerHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.has_request, self.may_respond = threading.Event(), threading.Event()


class IssuerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = self.server.url
        endpoints = {f"{name}_endpoint": f"{url}/{name}" for name in ("authorization", "token")}
        self.send_json({"issuer": url, "jwks_uri": f"{url}/jwks", **endpoints})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.has_request.set()
        self.server.may_respond.wait()
        tokens = {"access_token": "dummy-access-2", "refresh_token": "dummy-refresh-2"}
        self.send_json({"token_type": "Bearer", "expires_in": 3600, **tokens})

    def send_json(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_respond.set()
        server.shutdown()


@pytest.fixture
def expired_kit(create_kit, issuer):
    """A kit whose only credential is an expired login."""
    kit = create_kit("The answer", backend="responses")
    del kit.env["XAI_API_KEY"]
    kit.env |= {"GROK_OIDC_ISSUER": issuer.url, "GROK_OIDC_CLIENT_ID": "client"}
    now = datetime.now(UTC)
    login = {
        "key": "dummy-access-1",
        "refresh_token": "dummy-refresh-1",
        "auth_mode": "oidc",
        "create_time": (now - timedelta(hours=1)).isoformat(),
        "expires_at": (now - timedelta(seconds=10)).isoformat(),
        "user_id": "dummy-user",
        "oidc_issuer": issuer.url,
        "oidc_client_id": "client",
    }
    (kit.home / "auth.json").write_text(json.dumps({f"{issuer.url}::client": login}))
    return kit


async def test_cancel_during_a_refresh_keeps_the_login(expired_kit, issuer, run):
    async with anyio.create_task_group() as group:
        group.start_soon(run, expired_kit.grok())
        await wait_until(issuer.has_request.is_set)
        group.cancel_scope.cancel()
    issuer.may_respond.set()
    await wait_until(lambda: not list_children())
    assert "dummy-refresh-2" in (expired_kit.home / "auth.json").read_text()
    assert expired_kit.requests == []


HOST = "import anyio, grokstream; anyio.run(grokstream.Grok().run, 'Go')"


async def test_host_killed_during_a_refresh_keeps_the_login(expired_kit, issuer):
    argv = [sys.executable, "-c", HOST]
    with subprocess.Popen(argv, env=expired_kit.env, cwd=expired_kit.workspace) as host:
        try:
            await wait_until(issuer.has_request.is_set, 30)
            descendants = psutil.Process(host.pid).children(recursive=True)
        finally:
            host.kill()
    await anyio.sleep(0.3)  # time for a faulty supervisor to kill the CLI
    issuer.may_respond.set()
    await wait_until(lambda: not any(map(is_alive, descendants)))
    assert "dummy-refresh-2" in (expired_kit.home / "auth.json").read_text()
    assert expired_kit.requests == []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# Holds the lock as the CLI does, with a running tool, until the file `response` exists.
REFRESHING_CLI = """
import fcntl, subprocess
lock = open("auth.json.lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
print(f"{os.getpid()}:0", file=lock, flush=True)
subprocess.Popen(["sleep", sys.argv[1]], start_new_session=True)
if sys.argv[2:] == ["unlock"]: lock.close()
print(os.getpid(), flush=True)
while not os.path.exists("response"): time.sleep(0.01)
for name in ("cache.json", "auth.json"):
    open("temporary", "w").close(); os.rename("temporary", name)
open("continued", "w").close()
time.sleep(600)
"""


@pytest.fixture
def start_refresh(tmp_path, sleep_marker):
    async def start(*arguments, prefix=(), **options):
        cli = write_cli(tmp_path / "cli", REFRESHING_CLI)
        argv = [*prefix, str(cli), sleep_marker, *arguments]
        options["login_lock"] = str(tmp_path / "auth.json.lock")
        process = SupervisedProcess(argv, str(tmp_path), {}, **options)
        return process, psutil.Process(int(await read_line(process)))

    return start


@pytest.mark.parametrize("prefix", [(), ("/bin/sh", "-c", '"$@"; :', "sh")], ids=["cli", "wrapper"])
async def test_timer_kills_tools_at_once_and_the_cli_when_it_has_saved(
    start_refresh, tmp_path, sleep_marker, prefix
):
    process, cli = await start_refresh(prefix=prefix, scratch=ScratchDirectory())
    process.set_timer("timeout", 0)
    await read_all(process)
    assert (await process.wait()).reason == "timeout"
    assert find_sleep_processes(sleep_marker) == []
    assert is_alive(cli)
    (tmp_path / "response").touch()
    await wait_until(lambda: not list_children())
    assert (tmp_path / "auth.json").exists()
    assert not (tmp_path / "continued").exists()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_refresh_that_never_finishes_is_killed(start_refresh, anyio_backend):
    process, cli = await start_refresh()
    process.close()
    await wait_until(lambda: not is_alive(cli), 20)


async def test_cli_that_has_released_the_lock_is_killed_at_once(start_refresh):
    process, cli = await start_refresh("unlock")
    process.stop()
    await process.wait()
    assert not is_alive(cli)


async def test_refresh_of_another_run_is_ignored(start_refresh, tmp_path):
    holder, holder_cli = await start_refresh()
    login_lock = str(tmp_path / "auth.json.lock")
    process = SupervisedProcess(["/bin/sleep", "600"], "/", {}, login_lock=login_lock)
    process.stop()
    await process.wait()
    assert len(psutil.Process().children()) == 1
    assert is_alive(holder_cli)
    holder_cli.kill()
    await holder.wait()
