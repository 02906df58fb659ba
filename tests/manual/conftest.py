import pytest

from tests.support import get_cli_path


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def cli():
    return get_cli_path()
