import pytest

from tests.support import get_cli_path
from tests.workspace.git_support import create_repository


@pytest.fixture
def cli():
    """The command knows nothing of the CLI's version, so one is enough."""
    return get_cli_path()


@pytest.fixture
def command_options(kit, tmp_path):
    """Keywords for `subprocess`, with which the command uses `kit` and `tmp_path`."""
    return {"cwd": kit.workspace, "env": {**kit.env, "TMPDIR": str(tmp_path)}}


@pytest.fixture
def repository(kit):
    return create_repository(kit.workspace, {"a.txt": "old\n", "sub/b.txt": "old\n"})
