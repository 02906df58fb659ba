import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import msgspec
import pytest

from grokstream import ApplyError, ChangedFile, Changes
from grokstream._workspace.worktree import create_worktree
from tests.workspace.git_support import (
    create_changes,
    create_repository,
    read_state,
    read_tree,
    run_shell,
    write_files,
)

LINES = "".join(f"line {index}\n" for index in range(20))
NAMES = [
    "a",
    "b",
    "c d",
    "naïve",
    "文件",
    '"q"',
    "back\\slash",
    "new\nline",
    "tab\t",
    "-n",
    ":(x)*",
]
NAMES += ["end ", os.fsdecode(b"latin\xe9")] if sys.platform == "linux" else []


@pytest.fixture
def repository(tmp_path):
    return create_repository(tmp_path / "repository", {"a": LINES, "b": "b\n", "src/c": "c\n"})


def create_addition(*paths):
    """Changes that add `paths`, whatever they are."""
    template = "diff --git a/{0} b/{0}\nnew file mode 100644\n--- /dev/null\n+++ b/{0}\n"
    patch = "".join(template.format(path) + "@@ -0,0 +1 @@\n+x\n" for path in paths)
    return Changes(patch.encode(), (), None)


def generate_content(rng):
    line_ending = rng.choice([b"\n", b"\r\n", b" \n", b"\r"])
    text = line_ending.join(b"line %d" % rng.randrange(30) for _ in range(rng.randrange(1, 30)))
    late_null = b"x\n" * 5000 + b"\0" + text
    return rng.choice(
        [b"", rng.randbytes(300), text, text + line_ending, b"\xe9" + text, late_null]
    )


def remove_path(path):
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def clear_random_path(rng, root):
    """A path that does not exist. Whatever was at it, or in place of its parents, is removed."""
    path = root
    for _ in range(rng.randrange(3)):
        path /= rng.choice(NAMES[:4])
        if not path.is_dir(follow_symlinks=False):
            remove_path(path)
            path.mkdir()
    path /= rng.choice(NAMES)
    remove_path(path)
    return path


def mutate_tree(rng, root, step_count):
    for _ in range(step_count):
        operation = rng.choice(["write", "write", "link", "edit", "chmod", "delete", "rename"])
        if operation == "write":
            clear_random_path(rng, root).write_bytes(generate_content(rng))
        elif operation == "link":
            clear_random_path(rng, root).symlink_to(rng.choice([*NAMES, "..", "/missing"]))
        elif paths := sorted(read_tree(root)):
            path = root / rng.choice(paths)
            if operation == "delete":
                path.unlink()
            elif operation == "rename":
                path.rename(root / "moving")
                (root / "moving").rename(clear_random_path(rng, root))
            elif operation == "chmod" and not path.is_symlink():
                path.chmod(path.stat().st_mode ^ 0o111)
            elif not path.is_symlink():
                content = path.read_bytes()
                index = rng.randint(0, len(content))
                path.write_bytes(
                    content[:index] + generate_content(rng)[:20] + content[index + 5 :]
                )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEED_COUNT", 20))))
async def test_applying_changes_reproduces_copy(tmp_path, seed):
    rng = random.Random(seed)
    run_shell(tmp_path, "git init -q")
    mutate_tree(rng, tmp_path, 50)
    run_shell(tmp_path, "git add -A; git commit -qm first --allow-empty")
    mutate_tree(rng, tmp_path, 10)
    changes = None
    for _ in range(2):
        async with create_worktree(str(tmp_path), changes) as worktree:
            root = Path(worktree.copy.root)
            mutate_tree(rng, root, 25)
            expected_tree = read_tree(root)
            async with worktree.revert_changes():
                mutate_tree(rng, root, 15)
            changes = await worktree.get_changes()
    original_tree = read_tree(tmp_path)
    await msgspec.json.decode(msgspec.json.encode(changes), type=Changes).apply(tmp_path)
    assert read_tree(tmp_path) == expected_tree
    changed_paths = {path for path, _ in original_tree.items() ^ expected_tree.items()}
    assert len(changed_paths) == sum(2 if file.old_path else 1 for file in changes.files)


async def test_changes_are_serializable_and_frozen(repository):
    changes = await create_changes(repository, "mv a moved; rm b; chmod +x src/c; echo n >é")
    assert changes.files == (
        ChangedFile("b", "deleted"),
        ChangedFile("moved", "renamed", "a"),
        ChangedFile("src/c", "modified"),
        ChangedFile("é", "added"),
    )
    assert pickle.loads(pickle.dumps(changes)) == changes
    assert msgspec.json.decode(msgspec.json.encode(changes), type=Changes) == changes
    with pytest.raises(AttributeError):
        changes.patch = b""


async def test_patch_is_accepted_by_git_apply(repository, tmp_path):
    changes = await create_changes(repository, "mv a moved; printf '\\0\\1' >b")
    (tmp_path / "patch").write_bytes(changes.patch)
    run_shell(repository, "git apply ../patch")
    assert (repository / "b").read_bytes() == b"\0\1"


async def test_large_file_round_trips(repository):
    changes = await create_changes(repository, "seq 400000 >large")
    cumulative_changes = await create_changes(repository, "true", changes)
    await cumulative_changes.apply(repository)
    assert (repository / "large").read_text() == run_shell(repository, "seq 400000")


async def test_unrelated_work_and_index_are_unchanged(repository):
    changes = await create_changes(repository, "echo agent >>a")
    write_files(repository, {"a": "user\n" + LINES, "b": "staged\n", "untracked": "u\n"})
    run_shell(repository, "git add b")
    expected_state = read_state(repository) | {"a": (False, f"user\n{LINES}agent\n".encode())}
    await changes.apply(repository)
    assert read_state(repository) == expected_state


async def test_permissions_are_preserved(repository):
    changes = await create_changes(repository, "echo 1 >>a; chmod +x b")
    run_shell(repository, "chmod 600 a; chmod 640 b")
    await changes.apply(repository)
    assert (repository / "a").stat().st_mode & 0o777 == 0o600
    assert (repository / "b").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("script", "directory", "expected_path"),
    [
        ("true", "src", "src/c"),
        ("git clone -q . ../clone", "../clone", "../clone/src/c"),
        ("git worktree add -q ../linked", "../linked/src", "../linked/src/c"),
        ("ln -s repository ../link", "../link", "src/c"),
        ("rm -rf .git", ".", "src/c"),
    ],
)
async def test_apply_in_other_directory(repository, script, directory, expected_path):
    changes = await create_changes(repository / "src", "echo 1 >>src/c")
    run_shell(repository, script)
    await changes.apply(repository / directory)
    assert (repository / expected_path).read_text() == "c\n1\n"


async def test_empty_patch_changes_nothing(repository):
    expected_state = read_state(repository)
    await (await create_changes(repository, "true")).apply(repository)
    assert read_state(repository) == expected_state


async def test_emptied_directory_is_removed(repository):
    await (await create_changes(repository, "rm -r src")).apply(repository)
    assert not (repository / "src").exists()


@pytest.mark.parametrize(
    ("user_script", "message"),
    [
        ("echo user >b; echo user >src/c", r"(?s)\bb: .*src/c: "),
        ("rm b", "b: does not exist"),
        ("mkdir new; echo user >new/file", "new/file: already exists"),
        ("mkdir -p z/z; echo user >z/z/file", "z: already exists"),
        ("echo user >new", "new/file: new is not a directory"),
        ("mkdir ../outside; ln -s ../outside new", "new/file: new is not a directory"),
        ("mv src ../outside; ln -s ../outside src", "src/c: does not exist"),
    ],
)
async def test_conflict_names_files_and_changes_nothing(repository, user_script, message):
    script = "mv a moved; mkdir new; echo 1 | tee b src/c new/file z"
    changes = await create_changes(repository, script)
    run_shell(repository, user_script)
    expected_state = read_state(repository.parent)
    with pytest.raises(ApplyError, match=message):
        await changes.apply(repository)
    assert read_state(repository.parent) == expected_state


async def test_write_failure_changes_nothing(repository):
    changes = await create_changes(repository, "echo 1 >>a; head -c 100000 /dev/zero >z")
    expected_state = read_state(repository)
    code = f"""if True:
        import anyio, resource
        from grokstream import Changes
        resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))
        anyio.run(Changes({changes.patch!r}, (), None).apply, {str(repository)!r})
    """
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ApplyError" in process.stderr
    assert read_state(repository) == expected_state


@pytest.mark.parametrize(
    "path",
    [
        *("../outside", "src/../../outside", "./x", "src//../x", ".git/x", ".GIT/x", "src/.Git/x"),
        *("git~1/x", ".git./x", ".g\u200cit/x", "link/x", "git-link/x"),
    ],
)
async def test_patch_cannot_write_outside_directory_or_into_git(repository, path):
    run_shell(repository, "ln -s .. link; ln -s .git git-link")
    expected_state = read_state(repository.parent)
    with pytest.raises(ApplyError):
        await create_addition("valid", path).apply(repository)
    assert read_state(repository.parent) == expected_state


async def test_patch_cannot_write_through_its_own_link(repository):
    link = await create_changes(repository, "ln -s .. link")
    expected_state = read_state(repository.parent)
    with pytest.raises(ApplyError, match="link/x"):
        await Changes(link.patch + create_addition("link/x").patch, (), None).apply(repository)
    assert read_state(repository.parent) == expected_state


@pytest.mark.parametrize("directory", ["src", ".git"])
async def test_files_outside_subdirectory_are_refused(repository, directory):
    changes = await create_changes(repository, "mv a src/a")
    with pytest.raises(ApplyError, match="outside that directory: a"):
        await changes.apply(repository / directory)


async def test_invalid_patch_or_directory_is_refused(repository):
    with pytest.raises(ApplyError, match="No valid patches"):
        await Changes(b"not a patch", (), None).apply(repository)
    with pytest.raises(ApplyError, match="not a directory"):
        await create_addition("x").apply(repository / "missing")


async def test_concurrent_applies_lose_no_change(repository):
    first = await create_changes(repository, "{ echo first; cat a; } >x; mv x a")
    last = await create_changes(repository, "echo last >>a")
    async with anyio.create_task_group() as group:
        group.start_soon(first.apply, repository)
        group.start_soon(last.apply, repository)
    assert (repository / "a").read_text() == f"first\n{LINES}last\n"
