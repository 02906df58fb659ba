import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grokstream import (
    Error,
    ModelUsage,
    Plan,
    PlanStep,
    SessionId,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    Usage,
    parse_line,
    reduce,
)
from grokstream._protocol.framing import Framer
from grokstream._protocol.headless.decoder import HeadlessDecoder
from grokstream._protocol.reducer import Reducer
from tests.support import COUNTS, SESSION, STREAMS, end, line, text

EXPECTED_USAGE = Usage(7, 5, 0, 3, 15)
INVALID_LINES = [
    *(b"", b"  ", b"hello", b"{", b"[1]", b"null", b'{"type":5}', b'{"type":"new"}'),
    *(b'{"type":"text"}', b'{"type":"text","data":5}', b'{"type":"text","data":"\xff"}'),
    b'{"type":"text","data":"\\ud800"}',
    b'{"type":"text","data":"a"}{"type":"text","data":"b"}',
    b'{"type":"text",',
    b'"data":"two lines"}',
    b'{"type":"text","x":' + b"[" * 100_000,
]


def test_parse_line_accepts_bytes_and_str():
    assert parse_line(text("é\u2028")) == (Text("é\u2028"),)
    assert parse_line(text("é\u2028").encode()) == (Text("é\u2028"),)


@pytest.mark.parametrize("data", INVALID_LINES, ids=range(len(INVALID_LINES)))
def test_invalid_line_is_skipped_without_affecting_others(data):
    assert parse_line(data) == ()
    result = reduce(b"\n".join([text("a").encode(), data, text("b").encode(), end().encode()]))
    assert result.ok
    assert result.text == "ab"


def test_end_line_yields_session_usage_and_error_but_no_text():
    session, usage, error = parse_line(end(usage=COUNTS, stopReason="refusal", text="x"))
    assert session == SessionId(SESSION)
    assert usage == EXPECTED_USAGE
    assert error.kind == "refusal"


def test_error_line_yields_usage_then_error():
    assert parse_line(line("error", message="boom", usage=COUNTS)) == (
        EXPECTED_USAGE,
        Error("boom"),
    )


@pytest.mark.parametrize("message", [None, 5, {"a": 1}, ""])
def test_error_line_with_an_invalid_message_yields_an_error(message):
    (error,) = parse_line(line("error", message=message))
    assert isinstance(error, Error)
    assert error.message


@pytest.mark.parametrize(
    "fields",
    [
        *({"usage": usage} for usage in (None, "x", [], {}, {"input_tokens": 1})),
        *({"usage": {**COUNTS, "output_tokens": n}} for n in (-1, 1.5, "3", True, None, 10**400)),
        {"usage": {**COUNTS, "cache_creation_input_tokens": "x"}},
        {"usage": COUNTS, "usage_is_incomplete": True},
    ],
)
def test_usage_is_complete_or_absent(fields):
    assert parse_line(end(**fields)) == (SessionId(SESSION),)


@pytest.mark.parametrize(
    ("fields", "ticks", "dollars"),
    [
        ('"total_cost_usd_ticks":25000000', 25_000_000, 0.0025),
        ('"total_cost_usd":0.5', None, 0.5),
        ('"total_cost_usd_ticks":5,"cost_is_partial":true', None, None),
        ('"total_cost_usd_ticks":"x","total_cost_usd":-1', None, None),
        ('"total_cost_usd":1e999,"modelUsage":7', None, None),
    ],
)
def test_cost_is_known_or_none(fields, ticks, dollars):
    _, usage = parse_line(f"{end(usage=COUNTS)[:-1]},{fields}}}")
    assert usage == Usage(7, 5, 0, 3, 15, None, ticks, dollars)


def test_usage_is_reported_per_model():
    usage = reduce((STREAMS / "answer.jsonl").read_bytes()).usage
    share = ModelUsage("scripted-model", 1200, 800, 0, 40, 0.0025)
    assert usage == Usage(1200, 800, 0, 40, 2040, 12, 25_000_000, 0.0025, (share,))


def test_activity_events_require_the_option():
    lines = (STREAMS / "tools.jsonl").read_bytes().splitlines()
    default_types = {type(event) for data in lines for event in parse_line(data)}
    events = [event for data in lines for event in parse_line(data, activity=True)]
    assert default_types == {Text, SessionId, Usage}
    assert events[0] == Thought("The ")
    assert Plan((PlanStep("Summarise the notes", "in_progress"),)) in events
    assert ToolCall("call-2", "read_file", {"target_file": "NOTES.md"}, "read") in events
    results = {event.id: event for event in events if isinstance(event, ToolResult)}
    assert len(results) == 5
    assert [result.id for result in results.values() if result.failed] == ["call-3"]
    assert results["call-3"].output.startswith("1\n2\n")
    assert "async Python" in results["call-4"].output
    assert results["call-5"].output == "Changed /scratch/workspace/SUMMARY.md"


@pytest.mark.parametrize(
    ("raw", "output", "failed"),
    [
        ({"type": "Bash", "output": [195, 169], "exit_code": 0}, "é", False),
        ({"type": "MCP", "output": {"OkayOutput": "fine"}}, "fine", False),
        ({"type": "MCP", "output": {"Error": "bad"}, "is_error": True}, "bad", True),
        ({"type": "GrepSearch", "stdout": [], "exit_code": 1, "output": "none"}, "none", False),
        ({"rows": [1]}, '{"rows":[1]}', False),
    ],
)
def test_tool_output_is_converted_to_text(raw, output, failed):
    update = line("tool_call_update", toolCallId="1", status="completed", rawOutput=raw)
    assert parse_line(update, activity=True) == (ToolResult("1", output, failed),)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*COUNTS, "content", "text", "output", "A"]), inner)
    ),
    max_leaves=6,
)
LINE_TYPES = "text thought end error usage plan tool_call tool_call_update available_commands"
FIELDS = "data usage sessionId stopReason message entries toolCallId toolName rawInput rawOutput"
malformed_lines = st.builds(
    lambda kind, fields: json.dumps({"type": kind, "status": "failed", **fields}).encode(),
    st.sampled_from(LINE_TYPES.split()),
    st.dictionaries(st.sampled_from([*FIELDS.split(), "content", "modelUsage"]), json_values),
)
line_lists = st.lists(
    malformed_lines
    | st.sampled_from(INVALID_LINES[:-1])
    | st.text(max_size=8).map(lambda data: text(data).encode())
    | st.binary(max_size=20).map(lambda data: data.replace(b"\n", b""))
)


def decode_chunks(chunks):
    framer, decoder, reducer = Framer(), HeadlessDecoder(activity=True), Reducer(activity=True)
    reads = map(framer.feed, [*chunks, b""])
    return [event for lines in reads for event in reducer.feed(decoder.decode(lines))]


@given(line_lists, st.lists(st.integers(0, 2000)))
def test_events_do_not_depend_on_read_boundaries(lines, offsets):
    data = b"\n".join(lines)
    boundaries = sorted({0, len(data), *(offset % (len(data) + 1) for offset in offsets)})
    chunks = [data[start:stop] for start, stop in itertools.pairwise(boundaries)]
    assert decode_chunks(chunks) == decode_chunks([data])


@given(line_lists)
def test_batch_decoding_equals_line_by_line_decoding(lines):
    def filter_stateless(events):
        return [event for event in events if not isinstance(event, Error | Usage)]

    expected = [event for data in lines for event in parse_line(data, activity=True)]
    assert filter_stateless(decode_chunks([b"\n".join(lines)])) == filter_stateless(expected)


STRING_FRAGMENTS = [
    *(b"a", b"\\", b'"', b"\\n", b"n", b"\\u00", b"41", b"\\ud83d", b"\\ude00", b"\xc3", b"\xa9"),
    *(b"\x7f", b"\\u007f", b'"}', b"\n", b'","x":"', b"\\\\", b"\r"),
]


@given(
    st.lists(
        st.lists(st.sampled_from(STRING_FRAGMENTS) | st.just(b"ok"), max_size=2),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([b"\n", b"\r\n"]),
    st.sampled_from([b"text", b"thought"]),
)
@settings(max_examples=1000, derandomize=True)
def test_large_read_of_deltas_equals_line_by_line_decoding(strings, newline, line_type):
    strings = [[b"x" * 220], [b"y" * 220], *strings]
    lines = [b'{"type":"%s","data":"%s"}' % (line_type, b"".join(s)) + newline for s in strings]
    expected = decode_chunks(lines)
    assert decode_chunks([b"".join(lines)]) == expected
    assert reduce(lines).text == "".join(event.text for event in expected if type(event) is Text)


def test_large_read_of_deltas_is_merged_without_a_consumer():
    data = f"{text('a')}\n{text(chr(10) + 'é')}\n".encode() * 20
    (record,) = HeadlessDecoder(merge_text=True).decode(data)
    assert record.events == [Text("a\né" * 20)]


@given(line_lists, st.text())
def test_no_input_raises_and_ok_means_no_error(lines, last_line):
    result = reduce([*lines, last_line])
    assert result.ok == (result.error is None)
