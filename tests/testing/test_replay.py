import pytest

from grokstream.testing import Replay
from tests.support import end, text


async def test_a_replay_has_its_stderr_and_exit_code():
    with Replay([text("a"), end()], stderr="it's é", exit_code=4) as replay:
        result = await replay.grok().run("Go", check=False)
    assert result.text == "a"
    assert result.stderr == "it's é"
    assert result.exit_code == 4


def test_a_utf_16_stream_is_rejected():
    with pytest.raises(ValueError, match="UTF-16"):
        Replay(end().encode("utf-16"))
