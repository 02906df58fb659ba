import logging
import re

import pytest

import grokstream
from grokstream import Budget, Grok, Hooks, Job
from grokstream.testing import Call
from tests.support import VERSIONS


async def test_an_unknown_keyword_names_itself_and_the_call(kit):
    grok = kit.grok()
    async with grok.connect() as agent, agent.conversation() as chat:
        calls = {
            "Grok.run": lambda: grok.run("Go", cwd="."),
            "Grok.stream": lambda: grok.stream("Go", cwd="."),
            "Grok.run_sync": lambda: grok.run_sync("Go", cwd="."),
            "Grok.run_many": lambda: grok.run_many(["Go"], cwd="."),
            "Grok.run_best_of": lambda: grok.run_best_of("Go", cwd="."),
            "Agent.run": lambda: agent.run("Go", cwd="."),
            "Conversation.stream": lambda: chat.stream("Go", cwd="."),
            "Grok.replace": lambda: grok.replace(cdw="."),
            "Grok.connect": lambda: grok.connect(cdw=".").__aenter__(),
            "Agent.replace": lambda: agent.replace(cdw="."),
            "Agent.conversation": lambda: agent.conversation(cdw=".").__aenter__(),
            "Job": lambda: Job("Go", cdw="."),
        }
        for name, call in calls.items():
            with pytest.raises(TypeError, match=rf"^{re.escape(name)}\(\) .* 'c(wd|dw)'"):
                await call()


async def test_a_setting_of_the_process_cannot_change_for_a_session(kit):
    async with kit.grok().connect() as agent:
        with pytest.raises(ValueError, match="`env`"):
            agent.replace(env={})
        with pytest.raises(ValueError, match="`sandbox`"):
            await agent.conversation(sandbox="strict").__aenter__()
        with pytest.raises(ValueError, match="`deny`"):
            agent.replace(deny=["Bash"])
    with pytest.raises(ValueError, match="`executable`"):
        Job("Go", executable="grok")


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"deny": ["Bash"], "approve": print}, "`deny`.*`approve`"),
        ({"protocol": "headless", "budget": Budget(1)}, "headless.*`budget`"),
        ({"extra_args": ["--debug"], "protocol": "acp"}, '`extra_args`.*"acp"'),
        ({"permissions": "rules", "hooks": Hooks(stop=print)}, '"rules".*`hooks`'),
    ],
)
def test_a_conflict_names_both_settings(settings, pattern):
    with pytest.raises(ValueError, match=pattern):
        Grok(**settings)


async def test_both_protocols_give_the_same_result(kit):
    kit.add(lambda request: "Done" if request.after_tools else Call.read("x"))
    headless = await kit.grok(protocol="headless").run("Go")
    acp = await kit.grok(protocol="acp").run("Go")
    for name in ("text", "answer", "text_verified", "usage", "stop_reason", "output", "stderr"):
        assert getattr(acp, name) == getattr(headless, name)
    assert headless.exit_code == 0
    assert acp.exit_code is None


async def test_a_one_shot_acp_run_keeps_the_stderr_of_a_crash(create_fake):
    result = await create_fake("sys.exit('broken')", protocol="acp").run("Go", check=False)
    assert result.stderr == "broken\n"
    assert "code 1: broken" in result.error.message


async def test_get_info_calls_no_model(kit, cli):
    info = await kit.grok().get_info()
    assert info.version == next(version for version in VERSIONS if version in cli.parts)
    assert info.authenticated
    assert {"scripted", "other"} <= set(info.models)
    assert kit.requests == kit.side_requests == []
    assert re.fullmatch(r"\d+\.\d+\.\d+", grokstream.__version__)


async def test_the_debug_log_has_decisions_and_lines_but_no_credential(kit, caplog):
    key = kit.env["XAI_API_KEY"]
    kit.add(Call.write("file", "x"), f"The key is {key}")
    servers = {"broken": {"command": "false", "env": {"TOKEN": 'a "quoted" token'}}}
    with caplog.at_level(logging.DEBUG, "grokstream"):
        await kit.grok(approve=lambda _: "Not today").run("Go")
        await kit.grok(mcp_servers=servers).run("Go", check=False)
    assert "Protocol: acp. Reason: `approve`" in caplog.text
    assert f"Command: {kit.executable} agent" in caplog.text
    assert "Permission for write (call-1): Not today" in caplog.text
    assert '"method":"session/prompt"' in caplog.text
    assert "The key is" in caplog.text
    assert key not in caplog.text
    assert "quoted" not in caplog.text
