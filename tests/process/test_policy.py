"""The permission policy, without a CLI."""

import json
import os
import random
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream import Grok
from grokstream._engines.policy import create_policy
from grokstream._process.context import ExecutionContext
from grokstream._process.hook import parse_strings
from grokstream._process.scratch import ScratchDirectory
from tests.support import SESSION

FILES = [
    *("workspace/src/a.py", "workspace/tests/test_a.py", "workspace/.git/config", "outside/secret"),
    *("home/.grok/auth.json", "home/.ssh/id_ed25519", "home/.grok/skills/own/SKILL.md"),
    *("home/notes", "installed/SKILL.md", f"home/.grok/sessions/w/{SESSION}/terminal/1.log"),
    f"home/.grok/sessions/w/{SESSION}/subagents/child/meta.json",
    *("home/.grok/sessions/w/child/terminal/1.log", "home/.grok/sessions/w/other/terminal/1.log"),
]
LINKS = {
    "workspace/escape": "../outside",
    "workspace/dangling": "../outside/new",
    "workspace/self": ".",
    "workspace/loop": "loop",
    "workspace/git": ".git",
    "workspace/alias": "tests",
    "workspace/a\u202fb": "../outside/secret",
    "outside/back": "../workspace/src",
    "home/.grok/skills/linked": "../../../installed",
    "home/.grok/skills/not-a-skill": "../../../outside",
}


@pytest.fixture
def root(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for name, target in LINKS.items():
        (tmp_path / name).symlink_to(target)
    return tmp_path.resolve()


@pytest.fixture
def create(root):
    def create_test_policy(cwd="workspace", **settings):
        env = {"HOME": str(root / "home")}
        grok = Grok(cwd=root / cwd, env=env, inherit_env=False, **settings)
        return create_policy(ExecutionContext(grok), SESSION)

    return create_test_policy


def can_read(policy, path):
    return policy.find_denial("read_file", {"target_file": str(path)}) is None


def can_write(policy, path):
    return policy.find_denial("write", {"file_path": str(path)}) is None


@pytest.mark.parametrize(
    "path",
    [
        *(
            "src/a.py",
            "missing",
            " 'src/a.py' ",
            "self/src/../src/a.py",
            "{root}/outside/back/a.py",
        ),
        *("~/.grok/skills/own/SKILL.md", "~/.grok/skills/linked/SKILL.md"),
        f"~/.grok/sessions/w/{SESSION}/terminal/1.log",
        "~/.grok/sessions/w/child/terminal/1.log",
    ],
)
def test_readable_paths(create, root, path):
    assert can_read(create(), path.format(root=root))


@pytest.mark.parametrize(
    "path",
    [
        *("../outside/secret", " ../outside/secret", '"../outside/secret\\n"', "escape/secret"),
        *("escape/../home/notes", "self/../outside/secret", "a b", "loop", "src/\0", "~/notes"),
        *("~/../workspace/src/a.py", "~/.grok/auth.json", "~/.grok/skills/not-a-skill/secret"),
        *("~/.grok/sessions/w/other/terminal/1.log", "/proc/self/cwd/src/a.py"),
        *("{root}/workspace-sibling/a", ".{root}/workspace/../outside/secret"),
    ],
)
def test_unreadable_paths(create, root, path):
    assert not can_read(create(), path.format(root=root))


@pytest.mark.parametrize(
    "path",
    [
        *("escape/a", "dangling", "git/config", ".GIT/config", "src/.grok/a", "../outside/x/../a"),
        *("tests/test_a.py", "tests/new.py", "alias/test_a.py", "TESTS/a", "~/.grok/skills/own/a"),
    ],
)
def test_unwritable_paths(create, path):
    policy = create(permissions="edit", protected_paths=["tests"], read_paths=["/"])
    assert not can_write(policy, path)
    assert can_write(policy, "tests-data/new.py")


def test_a_workspace_that_contains_credentials_does_not_expose_them(create):
    policy = create("home", permissions="edit")
    assert can_read(policy, "notes")
    assert can_read(policy, ".grok/skills/own/SKILL.md")
    assert not can_read(policy, ".grok/auth.json")
    assert not can_read(policy, ".ssh/id_ed25519")
    assert "credentials" in policy.find_denial("grep", {"pattern": "x", "glob": "**"})


def test_read_paths_expose_credentials_only_by_name(create, root):
    assert not can_read(create(read_paths=[root / "home"]), "~/.ssh/id_ed25519")
    assert can_read(create(read_paths=[root / "home/.ssh"]), "~/.ssh/id_ed25519")
    assert can_read(create(read_paths=["/"]), "~/.ssh/id_ed25519")


def test_the_private_directory_of_a_run_is_not_part_of_a_workspace(create):
    policy = create(tempfile.gettempdir(), permissions="edit")
    assert not can_write(policy, f"{ScratchDirectory().path}/hook")
    assert not can_read(policy, f"{ScratchDirectory().path}/prompt.json")
    assert can_write(policy, "grokstream-notes/a")


def test_skills_of_the_repository_are_readable_from_a_subdirectory(create, root):
    (root / "workspace/.grok/skills").mkdir(parents=True)
    (root / "workspace/.claude").mkdir()
    (root / "workspace/.claude/skills").symlink_to(root / "outside")
    policy = create("workspace/src")
    assert can_read(policy, "../.grok/skills/a/SKILL.md")
    assert not can_read(policy, "../.claude/skills/secret")
    assert not can_read(policy, "../tests/test_a.py")


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("read_file", {}),
        ("read_file", {"target_file": ["src/a.py"]}),
        ("read_file", {"target_file": "src/a.py", "file_path": "escape/secret"}),
        ("apply_patch", {"patch": "*** Update File: src/a.py\n*** Move to: escape/a\n"}),
        ("apply_patch", {"patch": "*** Delete File: ../outside/back\n"}),
        ("run_terminal_command", {"command": "true"}),
        ("a_future_tool", {"file_path": "src/a.py"}),
    ],
)
def test_denied_calls(create, tool_name, arguments):
    assert create(permissions="edit").find_denial(tool_name, arguments)


def test_a_relative_path_starts_in_the_directory_of_the_subagent(create, root):
    policy, cwd = create(), str(root / "outside")
    assert policy.find_denial("read_file", {"target_file": "secret"}, cwd)
    assert policy.find_denial("grep", {"pattern": "x"}, cwd)


def test_execute_denies_the_tools_that_bypass_the_client(create):
    policy = create(permissions="execute")
    assert policy.find_denial("run_terminal_command", {"command": "true"}) is None
    assert policy.find_denial("kill_command_or_subagent", {}) is None
    for name in ("grep", "list_dir", "hashline_read", "memory_get", "spawn_subagent", "web_fetch"):
        assert policy.find_denial(name, {"path": "src"})


def test_a_permitted_path_resolves_inside_the_workspace(create, root):
    policy, generator = create(permissions="edit", protected_paths=["tests"]), random.Random(11)
    workspace = root / "workspace"
    names = ["..", "..", ".", "", "src", "a.py", "workspace", "outside", "back"]
    names += ["escape", "self", "dangling", "git", "alias"]
    permitted_count = 0
    for _ in range(3000):
        path = "/".join(generator.choices(names, k=generator.randint(1, 5)))
        argument = generator.choice(["{}", " {} ", '"{}"']).format(path)
        target = type(root)(os.path.realpath(workspace / path))
        if can_read(policy, argument):
            assert target.is_relative_to(workspace), argument
        if can_write(policy, argument):
            permitted_count += 1
            assert target.is_relative_to(workspace), argument
            assert not target.is_relative_to(workspace / ".git"), argument
            assert not target.is_relative_to(workspace / "tests"), argument
    assert permitted_count > 300


TEXT = st.text(st.sampled_from('"\\:{}[],u0 \n\0é\u2028😀a'), max_size=8)
OBJECTS = st.dictionaries(
    TEXT,
    st.recursive(
        TEXT | st.none() | st.integers(),
        lambda values: st.lists(values) | st.dictionaries(TEXT, values),
        max_leaves=8,
    ),
)


def assert_same_strings(parsed, expected):
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_same_strings(parsed[key], value)
        elif isinstance(value, list):
            assert isinstance(parsed[key], dict)
        else:
            assert parsed.get(key) == (value if isinstance(value, str) else None)
    assert parsed.keys() <= expected.keys()


@given(OBJECTS)
def test_the_hook_parses_strings_as_json_does(expected):
    text = json.dumps(expected, ensure_ascii=False)
    assert_same_strings(parse_strings(text), expected)
    for length in range(len(text)):
        for key, value in parse_strings(text[:length] + " [truncated]").items():
            assert isinstance(value, dict) or value == expected[key]
