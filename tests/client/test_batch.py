import itertools

import anyio
import pydantic
import pytest

from grokstream import Attachment, BatchError, Grok, GrokNotFound, Job, Usage
from grokstream.testing import Call
from tests.support import ORPHAN_SCRIPT, find_sleep_processes, wait_until, wait_until_sync

ECHO = """
    path = next(a for a in sys.argv if a.startswith("--prompt-file=")).partition("=")[2]
    prompt = json.load(open(path))[0]["text"]
    time.sleep(0.5 if prompt == "slow" else 0)
    print_text(prompt); sys.exit(1) if prompt == "bad" else print_end()
"""


async def test_results_keep_their_order_and_one_failure_costs_nothing(create_fake, tmp_path):
    finished = []
    jobs = ["slow", "bad", "", Job("x", cwd=tmp_path / "gone"), "fine"]
    results = await create_fake(ECHO).run_many(jobs, on_result=lambda *pair: finished.append(pair))
    assert [result.ok for result in results] == [True, False, False, False, True]
    assert [result.text for result in results] == ["slow", "bad", "", "", "fine"]
    assert results[3].error.kind == "config"
    assert "gone" in results[3].error.message
    assert sorted(finished, key=lambda pair: pair[0]) == list(enumerate(results))
    assert finished[-1][0] == 0


async def test_jobs_are_taken_only_when_a_slot_is_free(create_fake):
    started, finished, concurrency = [], [], []

    def generate_jobs():
        for number in range(9):
            started.append(number)
            concurrency.append(len(started) - len(finished))
            yield str(number)

    async def on_result(index, _):
        await anyio.sleep(0)
        finished.append(index)

    results = await create_fake(ECHO).run_many(generate_jobs(), limit=3, on_result=on_result)
    assert [result.text for result in results] == list("012345678")
    assert max(concurrency) == 3


async def test_cancelling_ends_every_run(create_fake, sleep_marker):
    async with anyio.create_task_group() as group:
        group.start_soon(
            lambda: create_fake(ORPHAN_SCRIPT + "wait").run_many(itertools.repeat("Go"), limit=3)
        )
        await wait_until(lambda: len(find_sleep_processes(sleep_marker)) == 15)
        group.cancel_scope.cancel()
    assert wait_until_sync(lambda: not find_sleep_processes(sleep_marker), 1)


async def test_errors_arrive_unwrapped(create_fake, tmp_path):
    with pytest.raises(GrokNotFound):
        await Grok(executable=tmp_path / "gone").run_many(["a", "b"])
    with pytest.raises(TypeError, match="not a single one"):
        await create_fake(ECHO).run_many("one prompt")
    with pytest.raises(ValueError, match="limit"):
        await create_fake(ECHO).run_many(["a"], limit=0)


async def test_each_job_has_its_own_workspace_one_shot_and_warm(kit, tmp_path):
    kit.add(lambda r: '{"n": 1}' if r.after_tools else Call.write(r.prompt, "x"))
    directories = [tmp_path / name for name in "abcd"]
    jobs = [
        Job(f"from-{directory.name}", directory)
        for directory in directories
        if not directory.mkdir()
    ]
    grok, schema = kit.grok(permissions="edit"), {"type": "object"}
    results = await grok.run_many(jobs[:2], schema=schema)
    async with grok.connect() as agent:
        results += await agent.run_many(jobs[2:], schema=schema)
    assert [[path.name for path in directory.iterdir()] for directory in directories] == [
        [j.prompt] for j in jobs
    ]
    assert [result.value for result in results] == [{"n": 1}] * 4
    assert Usage.total(results).total_tokens == 880


@pytest.mark.parametrize("cause", [KeyError, ZeroDivisionError, GrokNotFound])
async def test_a_fault_of_the_batch_keeps_every_paid_result(create_fake, cause):
    grok = create_fake(ECHO)

    def generate_jobs():
        yield from ("slow", "quick")
        if cause is KeyError:
            raise KeyError
        grok.executable.unlink()
        yield from itertools.repeat("late")

    on_result = (lambda *_: 1 / 0) if cause is ZeroDivisionError else None
    with pytest.raises(BatchError) as caught:
        await grok.run_many(generate_jobs(), limit=2, on_result=on_result)
    assert isinstance(caught.value.__cause__, cause)
    assert [result.answer for result in caught.value.results if result.ok] == ["slow", "quick"]


async def test_a_closed_agent_stops_the_batch(kit):
    async with kit.grok().connect() as agent:
        pass
    with pytest.raises(BatchError, match="closed") as caught:
        await agent.run_many(itertools.repeat("Go", 1000), limit=2)
    assert len(caught.value.results) <= 3


async def test_a_faulty_validator_fails_one_job_and_keeps_its_usage(kit):
    class Color(pydantic.BaseModel):
        name: str

        @pydantic.field_validator("name")
        @classmethod
        def translate_name(cls, name):
            return {"red": "rot"}[name]

    kit.add(lambda request: f'{{"name": "{request.prompt}"}}')
    good, bad = await kit.grok().run_many(["red", "blue"], schema=Color)
    assert good.value.name == "rot"
    assert bad.error.kind == "schema"
    assert "KeyError" in bad.error.message
    assert bad.usage.total_tokens == 110


async def test_a_faulty_observer_is_logged_and_fails_nothing(create_fake, caplog):
    class FaultyObserver:
        on_event = on_result = staticmethod(lambda _: 1 / 0)

    (result,) = await create_fake(ECHO, observer=lambda *_: FaultyObserver()).run_many(["a"])
    assert result.ok
    assert "ZeroDivisionError" in caplog.text


async def test_a_job_takes_attachments_and_a_fork(kit):
    kit.add(lambda _: "Done")
    grok = kit.grok()
    snapshot = await grok.capture((await grok.run("Remember heron")).session_id)
    job = Job("Go", attachments=[Attachment("notes", "An attached text")], fork=snapshot)
    (result,) = await grok.run_many([job])
    assert result.session_id != snapshot.session_id
    assert "Remember heron" in kit.requests[-1].texts("user")
    assert "An attached text" in kit.requests[-1].prompt
