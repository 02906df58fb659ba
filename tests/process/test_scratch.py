"""A scratch directory exists for exactly as long as its process."""

import os
import subprocess
import sys

import psutil
import pytest

from grokstream import GrokError
from grokstream._process.scratch import ScratchDirectory
from grokstream._process.supervisor import removal
from tests.process.support import read_all, read_line, start_shell
from tests.support import wait_until_sync


async def test_entries_can_be_added_in_any_order():
    scratch = ScratchDirectory()
    link = scratch.add_link("a/b/link", scratch.add_file("a/c/file", b"content"))
    scratch.add_directory("a/b")
    scratch.add_directory("a")
    process = start_shell(f"cat {link}; stat -c ' %a' {scratch.path}", scratch=scratch)
    assert await read_all(process) == b"content 700"
    await process.wait()
    assert not os.path.lexists(scratch.path)


@pytest.mark.parametrize("ending", ["exit", "stop", "supervisor killed"])
async def test_removal_does_not_follow_links(tmp_path, ending):
    (tmp_path / "file").touch()
    tmp_path.chmod(0o750)
    scratch = ScratchDirectory()
    scratch.add_link("sessions", str(tmp_path))
    script = f"ln -s {tmp_path} {scratch.path}/link; echo $PPID; read _"
    process = start_shell(script, scratch=scratch, writable_stdin=True)
    supervisor = psutil.Process(int(await read_line(process)))
    match ending:
        case "exit":
            process.write(b"\n")
        case "stop":
            process.stop()
        case _:
            supervisor.kill()
    await process.wait()
    assert not os.path.lexists(scratch.path)
    assert (tmp_path / "file").exists()
    assert tmp_path.stat().st_mode & 0o777 == 0o750


async def test_failed_creation_starts_nothing_and_leaves_nothing(tmp_path):
    scratch = ScratchDirectory()
    scratch.add_file("name", b"")
    scratch.add_link("name", "target")
    with pytest.raises(GrokError, match="File exists"):
        start_shell(f"touch {tmp_path}/started", scratch=scratch)
    assert wait_until_sync(lambda: not psutil.Process().children())
    assert not os.path.lexists(scratch.path)
    assert not (tmp_path / "started").exists()


REMOVE_AS_UNPRIVILEGED_USER = """
import os, runpy, sys
remove_tree = runpy.run_path(sys.argv[1])["remove_tree"]
top = os.open(".", os.O_RDONLY)
if os.getuid() == 0:  # root ignores modes
    os.chown(".", 65534, -1)
    os.setuid(65534)
os.mkdir("root"); os.chdir("root")
for depth in range(700):  # beyond PATH_MAX
    os.mkdir("nested"); open("file", "w").close()
    parent = os.open(".", os.O_RDONLY)
    os.chdir("nested"); os.chmod(parent, 0o500 * (depth % 2)); os.close(parent)
os.chdir(top)
remove_tree("root")
"""


def test_deep_read_only_tree_is_removed(tmp_path):
    argv = [sys.executable, "-c", REMOVE_AS_UNPRIVILEGED_USER, removal.__file__]
    subprocess.run(argv, cwd=tmp_path, check=True)
    assert os.listdir(tmp_path) == []


KILLED_HOST = """
import anyio, os
from grokstream._process.scratch import ScratchDirectory
from grokstream._process.supervised import SupervisedProcess

class InterruptedScratch(ScratchDirectory):
    def create_entries(self):
        super().create_entries()
        print(self.path, flush=True)
        os.kill(os.getpid(), 9)

async def main():
    SupervisedProcess(["/bin/sleep", "60"], "/", {}, scratch=InterruptedScratch())

anyio.run(main)
"""


def test_host_killed_during_creation_leaves_nothing(tmp_path):
    argv, env = [sys.executable, "-c", KILLED_HOST], {"TMPDIR": str(tmp_path)}
    assert str(tmp_path) in subprocess.run(argv, env=env, capture_output=True, text=True).stdout
    assert wait_until_sync(lambda: not os.listdir(tmp_path))
