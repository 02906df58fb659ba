"""The kind and the message of each failure. Tests that take `run` cover the warm agent too."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream import Error, RunError
from grokstream._protocol.classification import classify_payload, classify_report
from grokstream.testing import Call, Replay, Reply
from tests.support import line, text

HTML_PAGE = "<!DOCTYPE html><html><head><title>Bad\n gateway</title></head><body>x</body></html>"
LLAMA_CPP_ERROR = {"code": 400, "message": "too large", "type": "exceed_context_size_error"}


def create_http_error(status, message, code=None):
    return Reply(status=status, body={"code": code, "error": message})


# The reply, the expected kind, and a part of the expected message.
HOSTED_FAILURES = [
    (create_http_error(400, "Incorrect API key provided: xa***ey."), "auth", "grok login"),
    (create_http_error(402, "Grok Build usage balance exhausted"), "quota", "balance exhausted"),
    (create_http_error(403, "You have run out of credits"), "quota", "out of credits"),
    (create_http_error(429, "No more", "subscription:free-usage-exhausted"), "quota", "free"),
    (create_http_error(400, "The maximum prompt length is 500000"), "context_length", "500000"),
    (create_http_error(426, "Your Grok CLI is outdated"), "config", "outdated"),
    (Reply("Hel", drop=True), "server", "connection to the model failed"),
    (Reply(thought="Hm"), "server", "empty response"),
]
SELF_HOSTED_FAILURES = [
    (Reply("bad key", status=401), "auth", "grok login"),
    (Reply(status=400, body={"error": LLAMA_CPP_ERROR}), "context_length", "too large"),
    (Reply("slow down", status=429), "rate_limit", "slow down"),
    (Reply(HTML_PAGE, status=403), "other", "403"),
    (Reply("boom", status=500), "server", "boom"),
    (Reply("Cut", finish="length"), "max_tokens", "max_tokens"),
    (Reply("No", finish="content_filter"), "refusal", "refused"),
]


@pytest.mark.parametrize("backend", ["chat_completions", "responses"])
async def test_model_failures_have_a_kind_and_a_plain_message(create_kit, run, backend):
    failures = HOSTED_FAILURES if backend == "responses" else SELF_HOSTED_FAILURES
    kit = create_kit(lambda request: failures[int(request.prompt)][0], backend=backend)
    grok = kit.grok(env={"GROK_MAX_RETRIES": "1"})
    for index, (reply, expected_kind, expected_text) in enumerate(failures):
        events = []
        with pytest.raises(RunError, match=expected_text) as caught:
            await run(grok, str(index), on_event=events.append)
        result = caught.value.result
        assert not result.ok
        assert result.error.kind == expected_kind, reply
        assert expected_text in result.error.message
        assert not set("{\\<").intersection(f"{result.error.message} {caught.value}"), reply
        assert [event for event in events if isinstance(event, Error)] == [result.error]
        assert events[-1] == result.error
        assert result.session_id in [info.session_id for info in await grok.sessions()]


@pytest.mark.parametrize(
    ("status", "message", "expected_kind"),
    [
        (500, "This model's maximum context length is 8192 tokens", "context_length"),
        (403, "Your team has reached its monthly spending limit.", "quota"),
        (429, "insufficient_quota: You exceeded your current quota", "quota"),
        (429, "Ask a team admin to purchase more credits for higher limits", "rate_limit"),
        (402, "Rate limit", "quota"),
        (503, "The rate limit service is unavailable", "server"),
        (403, "Content violates usage guidelines", "other"),
        (400, "Bad request", "other"),
        (None, "empty response from model (reasoning_only)", "server"),
        (None, "reqwest error stream: error sending request for url", "server"),
    ],
)
def test_both_engines_classify_a_payload_alike(status, message, expected_kind):
    payload = {"message": message, "http_status": status}
    assert classify_payload(payload).kind == expected_kind
    assert classify_report(f"Internal error: {json.dumps(payload)}") == classify_payload(payload)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ('Error: Internal error: {"message": "a \\"b\\""}\nnext line', 'Error: a "b"\nnext line'),
        ('proxy: {"error": {"message": "{\\"detail\\": \\"inner\\"}"}}.', "proxy: inner."),
        (f"proxy: {HTML_PAGE}", "proxy: Bad gateway"),
        ("\x1b[31mred\x1b[0m", "red"),
        ('Internal error: {"promptUsage": {}}', "The CLI reported an error with no message."),
        ("invalid value '{\"type\": 1}'", "invalid value '{\"type\": 1}'"),
    ],
)
def test_a_report_becomes_plain_text(report, expected):
    assert classify_report(report).message == expected


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.just("\ud800"),
    lambda values: (
        st.lists(values) | st.dictionaries(st.sampled_from(["message", "error", "x"]), values)
    ),
    max_leaves=5,
)


@given(JSON_VALUES)
def test_any_payload_has_a_printable_message(payload):
    assert classify_payload(payload).message.encode()
    assert classify_report(f"Internal error: {json.dumps(payload)}").message.encode()


async def test_a_missing_login_is_an_auth_error(kit, run):
    result = await run(kit.grok(env={"XAI_API_KEY": None}), check=False)
    assert result.error.kind == "auth"
    assert "grok login" in result.error.message


@pytest.mark.parametrize("setting", ["model", "effort", "sandbox"])
async def test_an_unknown_setting_value_is_a_config_error(kit, run, setting):
    with pytest.raises(RunError, match="nonesuch") as caught:
        await run(kit.grok(**{setting: "nonesuch"}))
    assert caught.value.result.error.kind == "config"
    assert not kit.requests


async def test_an_unknown_flag_is_a_config_error(kit):
    with pytest.raises(RunError, match=r"code 2: .*--nonesuch") as caught:
        await kit.grok(extra_args=["--nonesuch"]).run("Go")
    assert caught.value.result.error.kind == "config"


async def test_max_turns_keeps_the_partial_result(kit, run):
    kit.add(lambda _: Reply("Looking", [Call.read("x")]))
    result = await run(kit.grok(max_turns=2), check=False)
    assert result.error.kind == "max_turns"
    assert result.text == "Looking" * 2
    assert result.answer == ""
    assert result.usage.output_tokens == 20


async def test_an_invalid_answer_is_a_schema_error(kit, run):
    kit.add('{"count": "three"}')
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    result = await run(kit.grok(), schema=schema, check=False)
    assert result.error.kind == "schema"
    assert result.value is None


async def test_a_key_that_the_server_quotes_is_redacted(kit, run):
    kit.add(Reply("Incorrect key xai-secret-key", status=401))
    with pytest.raises(RunError) as caught:
        await run(kit.grok(env={"XAI_API_KEY": "xai-secret-key"}))
    assert "xai-secret-key" not in f"{caught.value} {caught.value.result}"


@pytest.mark.parametrize(
    ("lines", "stderr", "expected"),
    [
        (["raw", line("error", message="detail")], "on stderr\n", "on stderr"),
        (["raw", line("error", message="detail")], "", "detail"),
        ([f"raw {n}" for n in range(25)], " \n", "\n".join(f"raw {n}" for n in range(5, 25))),
    ],
    ids=["stderr", "detail", "stdout"],
)
async def test_a_nonzero_exit_shows_the_best_available_detail(lines, stderr, expected):
    replay = Replay([text("partial"), *lines], stderr=stderr, exit_code=3)
    with replay, pytest.raises(RunError) as caught:
        await replay.grok().run("Go")
    assert str(caught.value) == f"The CLI exited with code 3: {expected}"
    assert caught.value.result.text == "partial"
    assert caught.value.result.stderr == stderr
