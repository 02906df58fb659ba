import copy
import dataclasses
import pickle

import pytest

from grokstream import Job
from grokstream.testing import Call, Replay

COPY_FUNCTIONS = {
    "method": lambda grok, **changes: grok.replace(**changes),
    "copy": copy.replace,
    "dataclasses": dataclasses.replace,
    "pickle": lambda grok, **changes: copy.replace(pickle.loads(pickle.dumps(grok)), **changes),
    "deepcopy": lambda grok, **changes: copy.replace(copy.deepcopy(grok), **changes),
}


@pytest.fixture(autouse=True)
def user_environment(monkeypatch, tmp_path):
    for name in ("HOME", "GROK_HOME", "GROK_AUTH_PATH", "XAI_API_KEY", "GROK_CODE_XAI_API_KEY"):
        monkeypatch.setenv(name, str(tmp_path / "real-login"))
    monkeypatch.setenv("USER_VARIABLE", "heron")


@pytest.fixture(params=["Scripted", "Replay"])
def grok(request, kit):
    with Replay([]) as replay:
        yield (kit if request.param == "Scripted" else replay).grok()


@pytest.mark.parametrize("inherit_env", [False, True])
@pytest.mark.parametrize("copy_grok", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
def test_every_copy_stays_isolated(grok, copy_grok, inherit_env):
    changed = copy_grok(grok, env={"MINE": "1"}, inherit_env=inherit_env)
    assert changed.env.items() >= {**grok.env, "MINE": "1"}.items()
    assert not changed.inherit_env
    assert not [name for name, value in changed.env.items() if "real-login" in value]
    assert ("USER_VARIABLE" in changed.env) == inherit_env


def test_home_cannot_be_unset(grok):
    with pytest.raises(ValueError, match="cannot unset HOME"):
        grok.replace(env={"HOME": None})


async def test_a_job_of_a_copy_has_only_the_kits_environment(kit, tmp_path):
    kit.add(Call.shell("env"), "Done")
    grok = copy.replace(kit.grok(permissions="full"), env={"MINE": "1"})
    await grok.run_many([Job("Go", cwd=tmp_path)])
    (output,) = kit.requests[-1].texts("tool")
    assert "heron" not in output
    assert "real-login" not in output
    assert "MINE=1\n" in output
    assert f"HOME={kit.home.parent}\n" in output
    assert kit.requests[-1].headers["authorization"] == "Bearer scripted-dummy-key"
