"""The shell environment policy that results from the overlay and the other layers."""

import json

import pytest

from grokstream.testing import Call
from tests.process.config_support import MANAGED_ENV

VARIABLES = dict.fromkeys(("MANAGED_A", "USER_B", "OVERLAY_C", "PATCHED_D", "VISIBLE"), "1")


def format_policy(**lists):
    lines = (f"{name} = {json.dumps(value)}\n" for name, value in lists.items())
    return "[shell_environment_policy]\n" + "".join(lines)


async def list_shell_variables(kit, run, env, **settings):
    kit.add(Call.shell("env"), "Done")
    await run(kit.grok(permissions="full", env=VARIABLES | MANAGED_ENV | env, **settings))
    names = {line.partition("=")[0] for line in kit.requests[-1].texts("tool")[-1].splitlines()}
    return names & {*VARIABLES, "XAI_API_KEY", "GROK_DEPLOYMENT_KEY", "GROK_AUTH_PATH"}


@pytest.mark.parametrize("inherit_config", [True, False])
async def test_exclude_lists_of_all_layers_apply(create_kit, run, inherit_config):
    kit = create_kit(config=format_policy(exclude=["user_*"]))
    (kit.home / "managed_config.toml").write_text(format_policy(exclude=["MANAGED_?"]))
    overlay = {"shell_environment_policy": {"exclude": ["OVERLAY_C", "PATCHED_D"]}}
    env = {"GROK_CONFIG": json.dumps(overlay)}
    names = await list_shell_variables(kit, run, env, inherit_config=inherit_config)
    assert names == {"VISIBLE"}


async def test_requirements_cannot_expose_the_key(create_kit, run):
    kit = create_kit(config=format_policy(exclude=["USER_B"]))
    (kit.home / "requirements.toml").write_text(format_policy(exclude=["MANAGED_A"]))
    assert await list_shell_variables(kit, run, {}) == {"OVERLAY_C", "PATCHED_D", "VISIBLE"}


async def test_include_only_is_not_widened(create_kit, run):
    kit = create_kit(config=format_policy(include_only=["PATH", "VIS*", "*KEY"]))
    (kit.home / "requirements.toml").write_text(format_policy(exclude=["MANAGED_A"]))
    assert await list_shell_variables(kit, run, {}) == {"VISIBLE"}


async def test_version_override_in_the_overlay_cannot_expose_the_key(create_kit):
    patch = {"minimum_version": "1.0.0", "shell_environment_policy": {"exclude": ["PATCHED_D"]}}
    env = {"GROK_CONFIG": json.dumps({"version_overrides": [patch]})}
    names = await list_shell_variables(create_kit(), lambda grok: grok.run("Go"), env)
    assert names == set(VARIABLES) - {"PATCHED_D"}


async def test_requirements_that_set_both_lists_are_refused(kit, run):
    (kit.home / "requirements.toml").write_text(format_policy(exclude=[], include_only=["*"]))
    with pytest.raises(ValueError, match=r"requirements\.toml sets .* inherit XAI_API_KEY"):
        await run(kit.grok())


async def test_invalid_exclude_list_is_refused(create_kit, run):
    with pytest.raises(ValueError, match=r"config\.toml has an invalid `shell_env.*\.exclude`"):
        await run(create_kit(config=format_policy(exclude="NAME")).grok())
