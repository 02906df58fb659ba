import json

import pytest

from grokstream import SessionError
from grokstream.testing import Call, Reply
from tests.sessions.support import echo_prompt, list_prompts, list_session_ids, run_and_capture
from tests.support import script_by_prompt


def list_session_directories(kit):
    return {path.parent for path in kit.home.glob("sessions/*/*/summary.json")}


async def test_no_file_keeps_the_text_of_a_deleted_session(kit, run, tmp_path):
    scripts = {"xylophone": [Call.subagent("zeppelin"), "Done"], "zeppelin": ["Sub"]}
    kit.add(script_by_prompt(**scripts, quokka=["Done"], before=["Done"], after=["Done"]))
    grok = kit.grok(permissions="full")
    before = await run(grok, "before")
    snapshot = await grok.capture((await run(grok, "xylophone")).session_id)
    await run(grok.replace(cwd=tmp_path), "quokka", resume=snapshot)
    await grok.delete_session(snapshot.session_id)
    after = await run(grok, "after")

    assert await list_session_ids(grok) == [after.session_id, before.session_id]
    assert len(list_session_directories(kit)) == 2
    contents = b"".join(path.read_bytes() for path in kit.home.rglob("*") if path.is_file())
    for word in (b"xylophone", b"zeppelin", b"quokka"):
        assert word not in contents
    (history,) = kit.home.glob("sessions/*workspace/prompt_history.jsonl")
    prompts = [json.loads(line)["prompt"] for line in history.read_text().splitlines()]
    assert prompts == ["before", "after"]
    with pytest.raises(SessionError, match="is missing"):
        await grok.delete_session(snapshot.session_id)


async def test_a_subagent_is_deleted_with_the_last_session_that_has_it(kit):
    kit.add(script_by_prompt(Go=[Call.subagent("sub"), "Done"], sub=["Sub"], Fork=["Done"]))
    grok = kit.grok(permissions="full")
    snapshot = await run_and_capture(grok, "Go")
    fork = await grok.run("Fork", fork=snapshot)
    subagent_id = next(kit.home.glob("sessions/*/*/subagents/*")).name
    with pytest.raises(SessionError, match="is a subagent of"):
        await grok.delete_session(subagent_id)
    await grok.delete_session(snapshot.session_id)
    assert list_prompts(await grok.capture(fork.session_id)) == ["Go", "Fork"]
    await grok.delete_session(fork.session_id)
    assert list_session_directories(kit) == set()
    assert list(kit.home.glob("sessions/.*")) == []


async def test_a_session_in_use_is_not_deleted(kit):
    kit.add(Reply(["a"] * 100, delay=0.1), echo_prompt)
    grok = kit.grok()
    async with grok.stream("Go") as stream:
        await anext(stream)
        with pytest.raises(SessionError, match="in use"):
            await grok.delete_session(stream.session_id)
    async with grok.connect() as agent:
        async with agent.conversation() as chat:
            await chat.run("one")
            with pytest.raises(SessionError, match="in use"):
                await grok.delete_session(chat.session_id)
            assert list_prompts(await chat.capture()) == ["one"]
        await grok.delete_session(chat.session_id)
    assert await list_session_ids(grok) == [stream.session_id]
