import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream._protocol.records import TurnTranscript
from grokstream._sessions.last_turn import _read_lines_backwards, read_last_turn
from grokstream.testing import Call, Reply
from tests.sessions.support import get_session_directory


def create_prompt(index, **fields):
    return json.dumps({"type": "user", "content": [], "prompt_index": index, **fields})


def create_reply(text, **fields):
    return json.dumps({"type": "assistant", "content": text, **fields})


SYNTHETIC_PROMPT = create_prompt(1, synthetic_reason="task_completed")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [create_reply("old"), create_prompt(1), create_reply("a"), create_reply("b")],
            TurnTranscript("ab", "b"),
        ),
        ([create_prompt(0), create_reply("a", tool_calls=[{}])], TurnTranscript("a", "")),
        ([create_prompt(0), create_reply("a"), SYNTHETIC_PROMPT], TurnTranscript("a", "a")),
        (
            [create_prompt(0), create_reply("a"), SYNTHETIC_PROMPT, create_reply("b")],
            TurnTranscript("a", "a", has_uncounted_usage=True),
        ),
        ([create_prompt(None), create_reply("a")], TurnTranscript(None, "a")),
        ([create_prompt(0), create_reply("a")[:-2]], TurnTranscript()),
    ],
    ids=["earlier turn", "narration", "unanswered", "synthetic turn", "compacted", "truncated"],
)
def test_read_last_turn(tmp_path, lines, expected):
    (tmp_path / "chat_history.jsonl").write_text("".join(f"{line}\n" for line in lines))
    assert read_last_turn(str(tmp_path), []) == expected


@given(st.lists(st.integers(0, 9) | st.integers(32_760, 32_770) | st.integers(0, 200_000)))
def test_lines_of_any_length_are_read_backwards(lengths):
    lines = [bytes([65 + index % 26]) * length for index, length in enumerate(lengths)]
    expected = [line for line in reversed(lines) if line]
    assert list(_read_lines_backwards(io.BytesIO(b"\n".join(lines)))) == expected


async def test_the_text_is_verified_after_compaction_and_rewind_without_older_history(kit):
    kit.add("One", "Two", "Three", Reply("Four. ", [Call.read("x")]), "Five")
    async with kit.grok().connect() as agent, agent.conversation() as chat:
        await chat.run("1")
        await chat.run("2")
        await chat.rewind(1)
        after_rewind = await chat.run("3")
        await chat.compact()
        history = get_session_directory(kit, chat.session_id) / "chat_history.jsonl"
        with history.open("r+b") as file:
            file.write(b"invalid")
        after_compaction = await chat.run("4")
    assert after_rewind.text == "Three"
    assert after_rewind.text_verified
    assert after_compaction.text == "Four. Five"
    assert after_compaction.text_verified
    assert after_compaction.usage.total_tokens == 220
