import json

import pytest

from grokstream import Grok, GrokNotFound
from tests.support import write_cli

PRINT_PROCESS_STATE = (
    "print_text(json.dumps([os.getcwd(), dict(os.environ), sys.argv])); print_end()"
)


async def get_process_state(grok):
    return json.loads((await grok.run("Go")).text)


def test_executable_search_order(tmp_path):
    env = {"PATH": f"{tmp_path}/path", "GROK_HOME": f"{tmp_path}/home", "HOME": str(tmp_path)}
    with pytest.raises(GrokNotFound, match="npm install -g @xai-official/grok"):
        Grok(env=env).stream("Go")
    for directory in (".grok/bin", "home/bin", "path"):
        (tmp_path / directory).mkdir(parents=True)
        cli = write_cli(tmp_path / directory / "grok", "")
        assert Grok(env=env).which() == str(cli)


async def test_missing_workspace_is_refused(create_fake, tmp_path):
    with pytest.raises(ValueError, match=r"`cwd` does not exist: .*missing"):
        await create_fake(PRINT_PROCESS_STATE, cwd=tmp_path / "missing").run("Go")


async def test_process_gets_cwd_env_and_arguments(create_fake, monkeypatch, tmp_path):
    monkeypatch.setenv("KEPT", "1")
    monkeypatch.setenv("REMOVED", "1")
    grok = create_fake(
        PRINT_PROCESS_STATE, env={"ADDED": "é", "REMOVED": None}, extra_args=["--debug"]
    )
    cwd, env, argv = await get_process_state(grok)
    assert cwd == str(tmp_path)
    assert argv[-1] == "--debug"
    assert env["KEPT"] == "1"
    assert env["ADDED"] == "é"
    assert "REMOVED" not in env
    assert "KEPT" not in (await get_process_state(grok.replace(inherit_env=False)))[1]


async def test_custom_model_key_is_excluded_from_commands(create_fake, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_text('[model.mine]\nenv_key = "MY_KEY"')
    overlay = json.loads(
        (await get_process_state(create_fake(PRINT_PROCESS_STATE)))[1]["GROK_CONFIG"]
    )
    assert "MY_KEY" in overlay["shell_environment_policy"]["exclude"]


@pytest.mark.parametrize("name", ["GROK_CONFIG", "GROK_CONFIG_PATH"])
def test_invalid_overlay_is_refused(create_fake, name):
    with pytest.raises(ValueError, match=f"{name} cannot be used"):
        create_fake(PRINT_PROCESS_STATE, env={name: "{invalid"}).stream("Go")


async def test_exec_failure_is_reported(create_fake):
    result = await create_fake("#!/no/such/interpreter").run("Go", check=False)
    assert "Could not start" in result.error.message
