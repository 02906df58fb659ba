import contextlib
import itertools
import os
import random
import tempfile
import threading
from unittest import mock

import hypothesis
import psutil
import pytest

from grokstream import Grok
from grokstream.testing import Scripted
from tests.support import VERSIONS, get_cli_path, list_children, wait_until_sync, write_cli

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-pair", action="store_true", help="run each CLI on each backend")


def pytest_collection_modifyitems(config, items):
    """Cover both CLI versions and both backends with two of their four combinations."""

    def is_redundant(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        pair = params.get("cli"), params.get("anyio_backend")
        return pair in ((VERSIONS[0], "trio"), (VERSIONS[1], "asyncio"))

    if not config.getoption("--every-pair"):
        items[:] = itertools.filterfalse(is_redundant, items)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=VERSIONS)
def cli(request):
    return get_cli_path(request.param)


@pytest.fixture
def cli_paths():
    return [get_cli_path(version) for version in VERSIONS]


@pytest.fixture
def create_kit(cli):
    with contextlib.ExitStack() as stack:
        yield lambda *script, **settings: stack.enter_context(
            Scripted(*script, **{"executable": cli, **settings})
        )


@pytest.fixture
def kit(create_kit):
    return create_kit(models=["other"])


@pytest.fixture
def default_kit(kit):
    """Set this process's environment and cwd so that a default `Grok()` uses the kit."""
    with mock.patch.dict(os.environ, kit.env, clear=True), contextlib.chdir(kit.workspace):
        yield kit


@pytest.fixture(params=["one-shot", "warm"])
def run(request):
    """Parametrize a test over `Grok.run` and `Agent.run`."""

    async def run_warm(grok, prompt="Go", **options):
        async with grok.connect() as agent:
            return await agent.run(prompt, **options)

    async def run_one_shot(grok, prompt="Go", **options):
        return await grok.run(prompt, **options)

    return run_warm if request.param == "warm" else run_one_shot


@pytest.fixture
def sleep_marker():
    """A unique argument for `sleep`, which identifies the processes of one test."""
    return f"300.{random.SystemRandom().randrange(10**12)}"


@pytest.fixture
def create_fake(tmp_path, sleep_marker):
    """A factory of `Grok` objects whose executable is a script. See `write_cli`."""
    indexes = itertools.count()

    def create_grok(body, **settings):
        executable = write_cli(tmp_path / f"cli{next(indexes)}", body)
        env = {"GROK_HOME": str(tmp_path / "home"), "MARK": sleep_marker, **settings.pop("env", {})}
        return Grok(**{"executable": executable, "cwd": tmp_path, "env": env, **settings})

    return create_grok


@pytest.fixture(autouse=True)
def check_leaks(tmp_path_factory, monkeypatch):
    """Fail a test that leaks a process, a zombie, a thread, a lock or a temporary file."""
    temporary_directory = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    initial_children = set(list_children())

    def list_leaks():
        return [
            *(set(list_children()) - initial_children),
            *(thread for thread in threading.enumerate() if "grokstream" in thread.name),
            *(file for file in psutil.Process().open_files() if "grokstream.lock" in file.path),
            *temporary_directory.glob("grokstream-*"),
        ]

    yield
    assert wait_until_sync(lambda: not list_leaks(), 5), list_leaks()
