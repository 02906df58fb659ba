"""`usage` is complete or `None`, and `partial_usage` is the known lower bound."""

import anyio
import psutil
import pytest

from grokstream import Text, Usage
from grokstream.testing import Call, Reply, Tokens
from tests.support import list_children, wait_until

LARGE_CONTEXT = Reply(calls=[Call.read("x")], usage=Tokens(input=250_000))
RETRY_HEADERS = {"x-should-retry": "true"}


@pytest.mark.parametrize(
    ("replies", "counted_tokens"),
    [
        ([Reply(thought="Hm")], 110),
        ([Reply("Do", drop=True)], 110),
        ([LARGE_CONTEXT], 250_120),
        ([Call("web_search", {"query": "cats"})], 220),
        ([Call.subagent("sub"), Reply("Su", drop=True), "Sub"], 330),
    ],
    ids=["reasoning only", "dropped", "compaction", "web_search", "dropped in a subagent"],
)
async def test_an_uncounted_request_makes_usage_unknown(kit, run, replies, counted_tokens):
    kit.add(*replies, "Done")
    events = []
    result = await run(kit.grok(permissions="full"), on_event=events.append)
    assert result.answer == "Done"
    assert result.usage is None
    assert Usage not in map(type, events)
    assert result.partial_usage.total_tokens == counted_tokens


async def test_a_refused_request_costs_nothing(kit, run):
    kit.add(Reply("Busy", status=503, headers=RETRY_HEADERS), Call.read("x"))
    kit.add(Reply("Slow down", status=429))
    result = await run(kit.grok(), check=False)
    assert result.error.kind == "rate_limit"
    assert result.usage.total_tokens == 110
    assert result.partial_usage == result.usage


async def test_a_truncated_response_makes_usage_unknown(kit, run):
    kit.add(Call.read("x"), Reply("Lon", finish="length"))
    result = await run(kit.grok(), check=False)
    assert result.error.kind == "max_tokens"
    assert result.usage is None
    assert result.partial_usage.total_tokens >= 110


async def test_an_earlier_turn_does_not_affect_usage(kit, run):
    kit.add(LARGE_CONTEXT, "One", "Two")
    snapshot = await kit.grok().capture((await kit.grok().run("Go")).session_id)
    assert (await run(kit.grok(), resume=snapshot)).usage.total_tokens == 110


@pytest.mark.parametrize("protocol", ["headless", "acp"])
@pytest.mark.parametrize("ending", ["timeout", "cancel", "close", "crash"])
async def test_partial_usage_survives_any_ending(kit, protocol, ending):
    kit.add(Call.read("x"), Call.read("y"), Reply(["a"] * 600, delay=0.05))
    stream = kit.grok(protocol=protocol, timeout=4 if ending == "timeout" else None).stream(
        "Go", check=False
    )
    with anyio.CancelScope() as scope:
        async with stream:
            assert await anext(stream) == Text("a")
            if ending == "cancel":
                scope.cancel()
            elif ending == "crash":
                find_cli_process(kit).kill()
            while ending != "close" and await anext(stream, None):
                pass
    await wait_until(lambda: not find_cli_process(kit))
    assert not stream.result.ok
    assert stream.result.usage is None
    assert stream.result.partial_usage.total_tokens == 220


def find_cli_process(kit):
    """Return the CLI among this test's own descendants."""
    for process in list_children():
        try:
            if process.cmdline()[:1] == [kit.executable]:
                return process
        except psutil.NoSuchProcess:
            continue
    return None
