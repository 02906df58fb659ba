import pytest

from tests.support import get_cli_path


@pytest.fixture
def anyio_backend():
    return "asyncio"  # the frameworks run on nothing else


@pytest.fixture
def cli():
    return get_cli_path()  # these use public names only, and the core is tested on both versions
