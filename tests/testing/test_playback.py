import re

import pytest

from grokstream.testing import Call, Reply, Scripted, Tokens


async def run_turns(grok, *prompts):
    """Return the last result and the snapshot after it."""
    snapshot = None
    for prompt in prompts:
        result = await grok.run(prompt, resume=snapshot)
        snapshot = await grok.capture(result.session_id)
    return result, snapshot


async def test_turns_and_parallel_subagents_run_again_in_the_new_workspace(kit, cli, tmp_path):
    old = kit.workspace
    subagents = [Call.subagent(f"Write {old}/{name}") for name in ("a", "b")]
    main_steps = [
        Reply("Delegating", subagents, thought="Two files"),
        "Both exist",
        Call.shell(f"cd {old} && cat a b > c && echo {old}-other >> c"),
        f"See {old}/c.",
    ]

    def get_reply(request):
        if not request.prompt.startswith("Write"):
            return main_steps.pop(0)
        path = request.prompt.split()[1]
        return "Written" if request.after_tools else Call.write(path, path[-1])

    kit.add(get_reply)
    _, snapshot = await run_turns(kit.grok(permissions="full"), "First", "Second")
    for path in old.iterdir():
        path.unlink()

    with Scripted.from_snapshot(snapshot, executable=cli) as replayed:
        assert len(replayed.unused_replies) == 8
        grok = replayed.grok(permissions="full", cwd=tmp_path)
        result, _ = await run_turns(grok, "First", "Second")
        replayed.assert_finished()
    assert result.answer == f"See {tmp_path}/c."
    assert (tmp_path / "c").read_text() == f"ab{old}-other\n"
    assert not list(old.iterdir())


async def test_task_ids_the_plan_file_and_hosted_searches_are_mapped(create_kit, cli):
    def wait_for_task(request):
        task_ids = re.findall("<task-id>(.*?)<", request.texts("tool")[-1])
        return Call("get_command_or_subagent_output", {"task_ids": task_ids, "timeout_ms": 60000})

    kit = create_kit(
        Call.web_search("herons"),
        Call.shell("sleep 0.3; echo egr''et", background=True),
        wait_for_task,
        Call("enter_plan_mode"),
        Call.plan("1. Count herons"),
        "Done",
        lambda _: "A reply in a synthetic turn",
        backend="responses",
    )
    _, snapshot = await run_turns(kit.grok(permissions="full"), "Go")

    with Scripted.from_snapshot(snapshot, executable=cli) as replayed:
        await replayed.grok(permissions="full").run("Go")
        replayed.assert_finished()
    request = replayed.requests[-1]
    assert "egret" in request.texts("tool")[1]
    assert request.texts("tool")[-1].endswith("## Plan:\n1. Count herons")
    assert "web_search_call" in [item.get("type") for item in request.body["input"]]


async def test_the_script_continues_after_the_recording(create_kit, kit):
    kit.add("Recorded")
    _, snapshot = await run_turns(kit.grok(), "Go")
    replayed = create_kit("Scripted")
    replayed.add_snapshot(snapshot)
    _, snapshot = await run_turns(replayed.grok(), "Go", "More")
    assert [message.text for message in snapshot.messages] == ["Go", "Recorded", "More", "Scripted"]


async def test_a_compacted_session_is_rejected(kit, cli):
    kit.add(Reply(calls=[Call.read("a")], usage=Tokens(input=250_000)), "Done")
    _, snapshot = await run_turns(kit.grok(), "Go")
    with pytest.raises(ValueError, match="compacted"):
        Scripted.from_snapshot(snapshot, executable=cli)
