import json
import time

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from grokstream import Grok, SessionId, Text, Usage
from grokstream.integrations.opentelemetry import instrument
from grokstream.testing import Call, Reply, Tokens
from tests.support import find_sleep_processes, run_example, wait_until


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


class Tracing:
    def __init__(self):
        exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(exporter))
        self.get_spans = exporter.get_finished_spans

    def instrument(self, grok, **options):
        return instrument(grok, tracer_provider=self.provider, **options)


@pytest.fixture
def tracing():
    return Tracing()


async def test_a_run_is_a_span_with_a_child_for_each_tool_and_no_content(kit, run, tracing):
    kit.add(Call.shell("echo secret"), Call.shell("exit 3"))
    kit.add(Reply("A secret", usage=Tokens(input=70, cached=30, reasoning=4)))
    grok, events = tracing.instrument(kit.grok(permissions="full", model="other")), []
    with tracing.provider.get_tracer("app").start_as_current_span("request"):
        result = await run(grok, "My secret", on_event=events.append)
    *tool_spans, run_span, request_span = tracing.get_spans()
    assert run_span.name == "invoke_agent grok-build"
    assert run_span.parent == request_span.context
    assert dict(run_span.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "x_ai",
        "gen_ai.agent.name": "grok-build",
        "gen_ai.request.model": "other",
        "gen_ai.conversation.id": result.session_id,
        "gen_ai.response.model": "scripted-model",
        "gen_ai.response.finish_reasons": ("end_turn",),
        "gen_ai.usage.input_tokens": 300,
        "gen_ai.usage.cache_read.input_tokens": 30,
        "gen_ai.usage.cache_write.input_tokens": 0,
        "gen_ai.usage.output_tokens": 30,
        "gen_ai.usage.reasoning.output_tokens": 4,
    }
    assert [span.name for span in tool_spans] == ["execute_tool run_terminal_command"] * 2
    assert [span.parent for span in tool_spans] == [run_span.context] * 2
    assert [span.attributes.get("error.type") for span in tool_spans] == [None, "tool_error"]
    assert not any("secret" in span.to_json() for span in tracing.get_spans())
    assert list(map(type, events)) == [Text, SessionId, Usage]


async def test_a_subagent_is_the_parent_of_its_tool_calls(kit, tracing):
    kit.add(Call.subagent("Read it"), Call.read("x"), "It is missing.", "Done.")
    await tracing.instrument(kit.grok(permissions="full", protocol="acp")).run("Go")
    spans = {span.name: span for span in tracing.get_spans()}
    assert spans["execute_tool read_file"].parent == spans["invoke_agent subagent"].context
    assert spans["invoke_agent subagent"].parent == spans["invoke_agent grok-build"].context
    assert spans["invoke_agent subagent"].status.is_ok


async def test_each_verification_is_a_span_that_covers_the_check(kit, tracing):
    check_times = []

    def verify(directory):
        check_times.append(time.time_ns())
        return len(check_times) > 1 or "The secret is wrong"

    kit.add("One.", "Two.")
    await tracing.instrument(kit.grok(verify=verify)).run("Go")
    failure, success, run_span = tracing.get_spans()
    assert dict(failure.attributes) == {
        "grokstream.verification.passed": False,
        "grokstream.verification.attempt_count": 1,
        "error.type": "verification",
    }
    assert success.name == "verify"
    assert success.parent == run_span.context
    assert success.status.is_ok
    assert failure.end_time < success.start_time < check_times[1] < success.end_time


async def test_a_failure_has_its_type_but_no_message_and_no_usage(kit, tracing):
    kit.add(Reply("The secret is wrong", status=401))
    await tracing.instrument(kit.grok()).run("Go", check=False)
    (span,) = tracing.get_spans()
    assert span.attributes["error.type"] == "auth"
    assert span.status.status_code == StatusCode.ERROR
    assert "secret" not in span.to_json()
    assert "usage" not in span.to_json()


async def test_a_cancelled_run_ends_every_span(kit, tracing, sleep_marker):
    kit.add(Call.shell(f"sleep {sleep_marker}"))
    async with anyio.create_task_group() as group:
        group.start_soon(tracing.instrument(kit.grok(permissions="full")).run, "Go")
        await wait_until(lambda: find_sleep_processes(sleep_marker))
        await anyio.sleep(0.2)
        group.cancel_scope.cancel()
    assert [span.attributes["error.type"] for span in tracing.get_spans()] == ["cancelled"] * 2


async def test_content_is_recorded_on_request(kit, tracing):
    kit.add(Call.shell("echo hi"), "It printed hi.")
    await tracing.instrument(kit.grok(permissions="full"), content=True).run("Print hi")
    tool, run = (span.attributes for span in tracing.get_spans())
    assert json.loads(tool["gen_ai.tool.call.arguments"])["command"] == "echo hi"
    assert "hi" in tool["gen_ai.tool.call.result"]
    assert json.loads(run["gen_ai.input.messages"])[0]["parts"][0]["content"] == "Print hi"
    assert json.loads(run["gen_ai.output.messages"])[0]["parts"][0]["content"] == "It printed hi."


def test_an_observer_is_never_replaced():
    with pytest.raises(ValueError, match="already"):
        instrument(instrument(Grok()))


def test_the_example(kit):
    kit.add("With pytest.")
    stdout = run_example(kit, "tracing.py", check=True).stdout
    assert json.loads(stdout)["name"] == "invoke_agent grok-build"
