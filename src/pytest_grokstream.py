"""The pytest plugin that provides the `scripted_grok` fixture.

pytest imports it at every start-up, so it is outside the `grokstream` package and imports that
package only when a test uses the fixture.
"""

import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

_KIT = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "the Grok Build CLI for the scripted_grok fixture (default: Grok().which())"
    parser.getgroup("grokstream").addoption("--grok-executable", metavar="PATH", help=description)
    parser.addini("grok_executable", description)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "scripted_grok(*script, **options): the arguments of the fixture's Scripted"
    )


@pytest.fixture
def scripted_grok(request: pytest.FixtureRequest) -> Iterator[Any]:
    """A `grokstream.testing.Scripted`. The test fails if it leaves scripted replies unused."""
    # Not a `lazy import`: pytest reads every attribute of a plugin, which would resolve it.
    from grokstream.testing import Scripted

    marker = request.node.get_closest_marker("scripted_grok")
    script, options = (marker.args, marker.kwargs) if marker else ((), {})
    with Scripted(*script, **{"executable": _get_executable(request.config), **options}) as kit:
        request.node.stash[_KIT] = kit
        yield kit
        del request.node.stash[_KIT]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Check the script here: in the fixture's teardown, the test would be reported as passed."""
    yield
    if kit := item.stash.get(_KIT, None):
        kit.assert_finished()


def _get_executable(config: pytest.Config) -> str | None:
    """Resolve a relative path against its origin, because a test can change directory."""
    executable: str | None = config.getoption("grok_executable")
    directory = config.invocation_params.dir
    if not executable:
        executable = config.getini("grok_executable")
        directory = config.inipath.parent if config.inipath else directory
    if executable and os.sep in executable:
        return os.path.join(directory, os.path.expanduser(executable))
    return executable or None
