import io

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream import (
    Error,
    Event,
    RunResult,
    SessionId,
    Text,
    TextReset,
    ToolCall,
    Usage,
    parse_line,
    reduce,
)
from tests.support import COUNTS, ROOT, SESSION, STREAMS, end, line, text


def read_stream(name):
    return (STREAMS / f"{name}.jsonl").read_bytes()


def test_the_answer_leaves_out_narration():
    result = reduce(read_stream("tools"))
    assert result.answer == "The notes say that grokstream runs Grok Build from async Python."
    assert result.text == result.output == "I'll read the notes.Now the checks." + result.answer
    assert result.ok
    assert not result.text_verified
    assert result.usage.total_tokens == 10200


def test_narration_alone_is_no_answer():
    assert reduce([text("Let me look"), line("tool_call"), end()]).answer == ""


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b"\n\n \n"),
        lambda data: data.rstrip(),
    ],
    ids=["crlf", "bom", "blank lines", "no final newline"],
)
def test_line_endings_and_blank_lines_do_not_affect_the_result(transform):
    clean = "".join(f"{item}\n" for item in (text("a"), text("b"), end(usage=COUNTS))).encode()
    data = transform(clean)
    for form in (data, data.decode(), io.BytesIO(data), io.StringIO(data.decode())):
        assert reduce(form) == reduce(clean)


@pytest.mark.parametrize("reason", ["end_turn", "EndTurn", None])
def test_a_normal_stop(reason):
    result = reduce([end(stopReason=reason)])
    assert result.ok
    assert result.stop_reason == reason
    assert result.session_id == SESSION


@pytest.mark.parametrize(
    ("lines", "exit_code", "kind"),
    [
        ([text("a")], 0, "protocol"),
        ([], 0, "protocol"),
        ([end()], 1, "other"),
        ([line("error", message="x"), end()], 0, "other"),
        ([end(), line("error", message="x")], 0, "other"),
        ([end(stopReason="refusal"), end()], 0, "refusal"),
        ([end(stopReason="Cancelled")], 0, "cancelled"),
        ([end(stopReason="MaxTokens")], 0, "max_tokens"),
        ([end(stopReason="brand_new")], 0, "other"),
        ([end(stopReason=7)], 0, "other"),
        ([end(structuredOutput=None, structuredOutputError="no")], 0, "schema"),
        (read_stream("needs-approval"), 0, "permission"),
        (read_stream("max-turns"), 1, "max_turns"),
        (read_stream("unauthorized"), 1, "auth"),
    ],
    ids=range(14),
)
def test_any_other_ending_fails(lines, exit_code, kind):
    result = reduce(lines, exit_code=exit_code)
    assert not result.ok
    assert result.error.kind == kind
    assert result.value is None


def test_usage_lines_are_never_added_and_an_empty_one_makes_usage_unknown():
    assert reduce([line("usage", usage=COUNTS), end(usage=COUNTS)]).usage.total_tokens == 15
    assert reduce([line("usage", usage=COUNTS), end()]).usage is None
    result = reduce(read_stream("no-usage"))
    assert result.ok
    assert result.session_id
    assert result.usage is None


def test_output_is_the_error_else_the_text_else_the_tail():
    assert reduce([text("a"), line("error", message="boom")]).output == "boom"
    assert reduce([text("a")]).output == "a"
    result = reduce([f"noise {n}" for n in range(30)], exit_code=2)
    assert result.output.splitlines() == [f"noise {n}" for n in range(10, 30)]
    assert result.text == result.answer == ""


def test_structured_output_is_plain_data():
    assert reduce(read_stream("schema")).value == {"count": 3}


def test_reduce_accepts_events():
    usage = Usage(1, 2, 0, 3, 6)
    result = reduce([Text("so"), ToolCall("1", "grep"), Text("a"), SessionId("s"), usage])
    assert result.ok
    assert result.text == "soa"
    assert result.answer == "a"
    assert result.usage == usage
    assert result.session_id == "s"
    assert result.stop_reason is None
    assert reduce([Text("a")]).error.kind == "protocol"
    assert reduce([SessionId("s"), Error("no", "refusal")]).error == Error("no", "refusal")


def test_lines_and_their_events_agree():
    lines = read_stream("tools").splitlines()
    from_events = reduce(event for item in lines for event in parse_line(item, activity=True))
    for field in ("ok", "text", "answer", "usage", "session_id"):
        assert getattr(from_events, field) == getattr(reduce(lines), field)


def test_other_items_are_refused():
    with pytest.raises(TypeError, match="lines or events, not dict"):
        reduce([{"type": "text"}])


@pytest.mark.parametrize("number", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("before", [[], [text("a"), "{junk"]])
def test_a_count_or_a_cost_that_is_not_a_number_affects_only_usage(number, before):
    result = reduce([*before, end(usage=COUNTS, total_cost_usd=number)])
    assert result.ok
    assert result.session_id == SESSION
    assert result.usage == Usage(7, 5, 0, 3, 15)
    result = reduce([*before, end(usage={**COUNTS, "cache_creation_input_tokens": number})])
    assert result.ok
    assert result.session_id == SESSION
    assert result.usage is None
    assert not reduce([*before, end(structuredOutput={"n": number})]).ok


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (f"{text('a')}\r{end()}\r", "must end in LF or CRLF."),
        (f"[\n{text('a')},\n{end()},\n]\n", "one JSON object a line, and it ends in ']'."),
        (text("a"), "without an `end` line."),
    ],
)
def test_a_stream_in_another_layout_is_named(stream, cause):
    assert reduce(stream).error.message.endswith(cause)


_TEXTS = st.text("ab\n", max_size=3)


@given(st.lists(st.builds(Text, _TEXTS) | st.builds(TextReset, _TEXTS) | st.just(ToolCall("", ""))))
def test_the_text_is_the_fold_of_the_events_and_ends_with_the_answer(events):
    expected = ""
    for event in events:
        expected = ("" if isinstance(event, TextReset) else expected) + getattr(event, "text", "")
    result = reduce([*events, SessionId("s")])
    assert result.text == expected
    assert result.text.endswith(result.answer)


@pytest.mark.parametrize(
    ("narration", "last_message"), [("LoLook. ", "Done"), ("Look. ", "DoDone")], ids=range(2)
)
def test_a_reset_keeps_narration_out_of_the_answer(narration, last_message):
    events = [Text(narration), ToolCall("1", "grep"), Text(last_message), TextReset("Look. Done")]
    assert reduce(events).answer == "Done"


@pytest.mark.parametrize(("status", "is_known"), [("completed", False), ("failed", True)])
def test_a_client_side_search_makes_usage_unknown_unless_it_failed(status, is_known):
    call = line("tool_call", toolCallId="1", toolName="web_search")
    update = line("tool_call_update", toolCallId="1", status=status)
    result = reduce([call, update, end(usage=COUNTS)])
    assert (result.usage is not None) == is_known
    assert result.partial_usage.total_tokens == 15


def test_compaction_makes_usage_unknown():
    result = reduce([line("auto_compact_started", percentage=98), end(usage=COUNTS)])
    assert result.usage is None
    assert result.partial_usage.total_tokens == 15


def test_the_json_of_version_0_1_loads():
    class Run(msgspec.Struct):
        events: list[Event]
        result: RunResult

    data = (ROOT / "fixtures/results-0.1.json").read_bytes()
    success, failure = msgspec.json.decode(data, type=list[Run])
    assert success.result.value == {"count": 3}
    assert success.result.usage.total_tokens == 218
    assert success.result.partial_usage == success.result.usage
    assert reduce(success.events).answer == success.result.answer
    assert failure.events == [failure.result.error]
    assert failure.result.partial_usage is None
