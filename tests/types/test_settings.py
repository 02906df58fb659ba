import dataclasses
import pickle

import pytest

from grokstream import Grok


@pytest.mark.parametrize(
    ("settings", "error_type", "pattern"),
    [
        ({"model": 5}, TypeError, "`model` must be a str"),
        ({"model": " "}, ValueError, "`model` must not be empty"),
        ({"rules": "a\0"}, ValueError, "`rules`.*NUL"),
        ({"cwd": 5}, TypeError, "`cwd` must be a path"),
        ({"env": {"A": 5}}, TypeError, "env.'A'"),
        ({"env": ["A"]}, TypeError, "`env` must be a mapping"),
        ({"inherit_env": "no"}, TypeError, "inherit_env"),
        ({"extra_args": "--debug"}, TypeError, "must be a list"),
        ({"max_turns": True}, TypeError, "max_turns"),
        ({"max_turns": 0}, ValueError, "max_turns"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"permissions": "write"}, ValueError, "'write'"),
        ({"allow": ["Bash"]}, ValueError, 'permissions="rules"'),
        ({"deny": ["bash"]}, ValueError, "'bash'"),
        ({"deny": ["Shell(rm *)"]}, ValueError, "Shell"),
        ({"deny": ["Bash(rm"]}, ValueError, "Name or Name"),
        ({"deny": ["Bash(echo a,b)"]}, ValueError, "comma"),
        ({"deny": ["Read(secret**)"]}, ValueError, "glob"),
        ({"deny": ["Read(a[b)"]}, ValueError, "glob"),
        ({"deny": ["Read(~/.ssh/**)"]}, ValueError, "full path"),
        ({"tools": ["raed_file"]}, ValueError, "raed_file"),
        ({"tools": ["grep,write"]}, ValueError, "grep,write"),
        ({"tools": ["workflow"]}, ValueError, "rules out"),
        ({"api_key": "x"}, TypeError, "api_key"),
    ],
)
def test_invalid_setting_is_named_in_the_error(settings, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        Grok(**settings)


@pytest.mark.parametrize(
    "rule", ["*", "Bash(git *)", "Read(**/.env)", "Edit(src/[ab]/**)", "mcp__db__*", "WebFetch"]
)
def test_valid_rule_is_accepted(rule):
    assert Grok(deny=[rule]).deny == (rule,)


@pytest.mark.parametrize(
    "flag",
    [
        *("--resume", "--resume=x", "-r", "-rx", "-c", "--continue", "--load", "--fork-session"),
        *("--yolo", "--always-approve", "--allowedTools=Bash", "--output-format=json", "-p", "--"),
        *("--model=x", "-mx", "--cwd", "--worktree", "--leader", "--session-id"),
    ],
)
def test_reserved_flag_is_refused(flag):
    with pytest.raises(ValueError, match="`extra_args` cannot contain -"):
        Grok(extra_args=["--debug", flag])


def test_settings_are_an_immutable_value():
    env, deny = {"A": "1"}, ["Bash"]
    grok = Grok(env=env, deny=deny)
    env["A"], deny[0] = "2", "Read"
    assert dict(grok.env) == {"A": "1"}
    assert grok.deny == ("Bash",)
    assert {grok} == {pickle.loads(pickle.dumps(grok)), grok.replace()}
    assert grok.replace(model="m").model == "m"
    assert grok.model is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        grok.model = "m"
    with pytest.raises(ValueError, match="timeout"):
        grok.replace(timeout=-1)


def test_repr_hides_env_values():
    grok = Grok(env={"XAI_API_KEY": "xai-secret"})
    assert "XAI_API_KEY" in repr(grok)
    assert "xai-secret" not in f"{grok!r} {grok.env} {vars(grok)}"
