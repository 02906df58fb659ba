import itertools
import logging
import threading

import anyio
import pytest

from grokstream import Budget, Hooks
from grokstream.testing import Call, Reply, Tokens
from tests.support import find_sleep_processes, wait_until

DIME = Tokens(cost_ticks=10**9)
FILE_NUMBERS = itertools.count()


def continue_working(_=None, delay=0):
    """Each call differs, because the CLI stops a turn of identical calls."""
    return Reply("Working. ", [Call.read(str(next(FILE_NUMBERS)))], usage=DIME, delay=delay)


async def test_a_held_call_is_answered_only_after_its_turn_has_stopped(kit, caplog):
    """An earlier response races with the cancel, and can start another model request."""
    caplog.set_level(logging.DEBUG, "grokstream")
    kit.add(continue_working)
    async with kit.grok(budget=Budget(total_tokens=1)).connect() as agent:
        await agent.run("Go", check=False)
    before_stop, stop, _ = caplog.text.partition('"stopReason":"cancelled"')
    assert stop
    assert '"decision":"deny"' not in before_stop
    assert len(kit.requests) == 1


@pytest.mark.parametrize("limit", [{"cost_usd": 0.25}, {"total_tokens": 300}], ids=str)
async def test_a_looping_run_stops_after_the_response_that_reaches_the_budget(kit, run, limit):
    budget, spent = Budget(**limit), []
    kit.add(lambda _: spent.append(budget.spent.total_tokens) or continue_working())
    result = await run(kit.grok(budget=budget), check=False)
    assert result.error.kind == "budget"
    assert result.text == "Working. " * 3
    assert spent == [0, 110, 220]
    assert result.usage.cost_ticks == 3 * 10**9
    assert budget.spent.cost_ticks == 3 * 10**9


async def test_a_final_answer_succeeds_and_nothing_starts_after_it(kit):
    kit.add(Reply("Done", usage=DIME))
    grok = kit.grok(budget=Budget(cost_usd=0.05))
    async with grok.connect() as agent, agent.conversation() as chat:
        assert (await chat.run("Go")).answer == "Done"
        results = [await runner.run("More", check=False) for runner in (chat, agent, grok)]
    assert [result.error.kind for result in results] == ["budget"] * 3
    assert len(kit.requests) == 1


async def test_overshoot_of_a_batch_is_one_response_for_each_run_in_flight(kit):
    kit.add(continue_working)
    budget = Budget(cost_usd=1)
    async with kit.grok(budget=budget).connect() as agent:
        endless = await agent.run_many(itertools.repeat("Go"), limit=4)
        request_count = len(kit.requests)
        listed = await agent.run_many(["Go"] * 100)
    assert 10 <= request_count <= 10 + 4
    assert len(kit.requests) == request_count
    assert len(endless) == 5
    assert len(listed) == 100
    assert {result.error.kind for result in endless + listed} == {"budget"}
    assert budget.spent.cost_ticks == sum(
        result.partial_usage.cost_ticks for result in endless if result.partial_usage
    )


def test_threads_share_a_budget(kit):
    kit.add(continue_working)
    grok, results = kit.grok(budget=Budget(cost_usd=1)), []

    def run_job():
        results.append(grok.run_sync("Go", check=False))

    threads = [threading.Thread(target=run_job) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [result.error.kind for result in results] == ["budget"] * 3
    assert 10 <= len(kit.requests) <= 10 + 3


@pytest.mark.parametrize("background", [False, True])
async def test_subagents_are_counted_and_stopped(kit, background):
    spawn = Reply(calls=[Call.subagent("sub", background=background)] * 2, usage=DIME)
    kit.add(lambda request: spawn if len(kit.requests) == 1 else continue_working())
    budget = Budget(cost_usd=1)
    async with kit.grok(permissions="full", budget=budget).connect() as agent:
        async with agent.conversation() as chat:
            result = await chat.run("Go", check=False)
            await anyio.sleep(0.5)
    assert result.error.kind == "budget"
    assert 10 <= len(kit.requests) <= 10 + 3
    assert budget.spent.total_tokens >= 1100
    assert budget.spent.cost_usd >= 0.1
    assert "estimated" in result.error.message


async def test_a_background_subagent_is_stopped_between_turns(kit):
    main = iter([Reply(calls=[Call.subagent("sub", background=True)], usage=DIME)])
    kit.add(
        lambda r: (
            continue_working(delay=0.1)
            if r.prompt == "sub"
            else next(main, Reply("Done", usage=DIME))
        )
    )
    budget = Budget(cost_usd=1)
    async with kit.grok(permissions="full", budget=budget).connect() as agent:
        async with agent.conversation() as chat:
            assert (await chat.run("Go")).ok
            await wait_until(lambda: budget.spent.total_tokens >= 1100, 30)
            await anyio.sleep(1)
    assert len(kit.requests) <= 10 + 2


async def test_a_run_in_a_command_stops_when_another_run_reaches_the_budget(kit, sleep_marker):
    wait = Reply(calls=[Call.shell(f"sleep {sleep_marker}")], usage=DIME)
    kit.add(lambda request: wait if request.prompt == "Wait" else continue_working())
    async with kit.grok(permissions="full", budget=Budget(cost_usd=0.3)).connect() as agent:
        async with agent.stream("Wait", check=False) as waiting:
            await wait_until(lambda: find_sleep_processes(sleep_marker), 30)
            await agent.run("Go", check=False)
            async for _ in waiting:
                pass
    assert waiting.result.error.kind == "budget"
    assert waiting.result.usage.cost_ticks == 10**9
    assert len(kit.requests) == 3


@pytest.mark.parametrize(
    "step", [Call("no_such_tool"), Call("read_file", {"wrong": 1})], ids=["unknown", "invalid"]
)
async def test_a_loop_of_calls_that_have_no_hook_is_stopped(kit, step):
    kit.add(lambda _: Reply("a", [step], usage=DIME, delay=0.3))
    result = await kit.grok(budget=Budget(cost_usd=0.25)).run("Go", check=False)
    assert result.error.kind == "budget"
    assert len(kit.requests) <= 3 + 1


async def test_a_stop_hook_cannot_continue_past_the_budget(kit):
    kit.add(lambda _: Reply("Answer", usage=DIME))
    grok = kit.grok(budget=Budget(cost_usd=0.15), hooks=Hooks(stop=lambda _: "Again"))
    assert (await grok.run("Go", check=False)).error.kind == "budget"
    assert len(kit.requests) == 2


@pytest.mark.parametrize(
    ("limit", "usage", "cause"),
    [({"cost_usd": 5}, Tokens(), "no cost"), ({"total_tokens": 5000}, None, "no usage")],
)
async def test_unknown_usage_fails_closed(kit, limit, usage, cause):
    kit.add(lambda _: Reply(calls=[Call.read("x")], usage=usage))
    result = await kit.grok(budget=Budget(**limit)).run("Go", check=False)
    assert result.error.kind == "budget"
    assert cause in result.error.message
    assert len(kit.requests) == 1


async def test_a_resumed_session_spends_only_its_new_turn(kit):
    kit.add(lambda _: Reply("Done", usage=DIME))
    snapshot = await kit.grok().capture((await kit.grok().run("a")).session_id)
    budget = Budget(cost_usd=1)
    await kit.grok(budget=budget).run("b", resume=snapshot)
    assert budget.spent.cost_ticks == 10**9
