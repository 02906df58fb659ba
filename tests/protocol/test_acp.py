import json

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from grokstream import Error, Text, TextReset, ToolProgress
from grokstream._protocol.acp.messages import Chunks, Message, Notification, decode_messages
from grokstream._protocol.acp.responses import parse_error, parse_prompt_response
from grokstream._protocol.acp.translator import UpdateTranslator
from grokstream._protocol.framing import decode_field
from grokstream._protocol.records import Outcome
from grokstream._protocol.reducer import Reducer


def encode_update(update, session_id="main", **meta):
    params = {"sessionId": session_id, "update": update, "_meta": meta}
    return json.dumps({"method": "session/update", "params": params}).encode() + b"\n"


def encode_chunk(text, stream_id=1, session_id="main", prompt_id="prompt"):
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    return encode_update(update, session_id, promptId=prompt_id, streamStartMs=stream_id)


def fold_lines(*lines):
    translator = UpdateTranslator("main", "prompt", activity=True)
    reducer, events = Reducer(activity=True), []
    for message in decode_messages(b"".join(lines)):
        if isinstance(message, Chunks):
            events += reducer.feed(translator.translate_chunks(message))
        elif notification := decode_field(message.params, Notification):
            events += reducer.feed(translator.translate_notification(notification))
    return events, reducer


RETRY = encode_update({"sessionUpdate": "retry_state", "type": "retrying", "error_type": "http"})


def test_consecutive_chunks_are_one_message_and_junk_is_skipped():
    lines = [encode_chunk("a"), encode_chunk("b"), b"junk\n", b'{"id":1,"result":null}\n']
    chunks, response = decode_messages(b"".join(lines))
    assert chunks.texts == ["a", "b"]
    assert response == Message(id=1, result=Raw(b"null"))


def test_text_of_a_subagent_or_of_another_prompt_is_dropped():
    lines = [encode_chunk("a", session_id="sub"), encode_chunk("b", prompt_id="task-completed-1")]
    assert fold_lines(*lines, encode_chunk("c"))[0] == [Text("c")]


def test_a_retry_that_overtakes_a_chunk_discards_it():
    lines = [encode_chunk("a"), RETRY, encode_chunk("stale"), encode_chunk("b", stream_id=2)]
    events = [event for event in fold_lines(*lines)[0] if isinstance(event, Text | TextReset)]
    assert events == [Text("a"), TextReset(""), Text("b")]


def test_progress_can_split_a_utf_8_sequence():
    update = {"sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "in_progress"}
    lines = [encode_update({**update, "rawOutput": {"output_delta": [n]}}) for n in "é".encode()]
    assert fold_lines(*lines)[0] == [ToolProgress("1", "é")]


def test_repeated_calls_are_a_failure_despite_the_stop_reason():
    response = b'{"stopReason":"end_turn","_meta":{"cancellationCategory":"action_stationarity"}}'
    assert parse_prompt_response("main", Raw(response))[-1].error.kind == "max_turns"


KEYS = """sessionUpdate _meta toolCallId rawInput rawOutput title kind status content entries usage
type attempt reason error_type child_session_id output_delta text path oldText newText x.ai/tool
name stopReason structuredOutput inputTokens outputTokens cachedReadTokens costUsdTicks modelUsage
promptUsage message http_status input_tokens output_tokens cache_read_input_tokens"""
UPDATE_TYPES = """tool_call tool_call_update plan response_completed retry_state subagent_spawned
subagent_finished auto_compact_completed agent_message_chunk agent_thought_chunk"""
WORDS = st.sampled_from(["completed", "failed", "in_progress", "retrying", "end_turn", "", "x"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 300) | st.floats() | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=12,
)
updates = st.builds(
    lambda update_type, fields: encode_update({**fields, "sessionUpdate": update_type}),
    st.sampled_from(UPDATE_TYPES.split()),
    st.dictionaries(st.sampled_from(KEYS.split()), values, max_size=6),
)


@given(st.lists(updates | st.binary(max_size=20).map(lambda data: data + b"\n")), values)
def test_no_message_raises_and_only_a_well_formed_response_succeeds(lines, response):
    _, reducer = fold_lines(*lines)
    reducer.feed([*parse_prompt_response("main", Raw(json.dumps(response))), Outcome()])
    is_normal = isinstance(response, dict) and response.get("stopReason") == "end_turn"
    assert is_normal or not reducer.result.ok


@given(values, WORDS, values)
def test_any_error_response_is_an_error(code, title, data):
    assert isinstance(parse_error(code, title, data).error, Error)
