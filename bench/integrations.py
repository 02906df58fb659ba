"""The cost of each integration, against the plain call that does the same work."""

import logging
import tempfile
from functools import partial

import agents
import pydantic_ai
from langchain.agents import create_agent
from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai import direct
from temporalio.testing import ActivityEnvironment

from grokstream.integrations import langchain, openai_agents, opentelemetry, temporal
from grokstream.integrations.pydantic_ai import GrokBuildModel, grok_tool
from tests.integrations import frameworks

from .harness import (
    END_LINE,
    ROOT,
    create_grok,
    create_player,
    format_duration,
    generate_deltas,
    measure_medians,
    print_table,
    time_async,
)


async def read_stream(create_stream):
    async for _ in create_stream():
        pass


def create_tool_pairs(grok):
    """The baseline is the same agent with a minimal tool, which reports no usage or progress."""

    async def grok_build(prompt: str) -> str:
        """Run a prompt."""
        return (await grok.run(prompt)).answer

    def create_pydantic_run(tool):
        agent = pydantic_ai.Agent(frameworks.create_pydantic_model("Go"), tools=[tool])
        return partial(agent.run, "Go")

    def create_langchain_run(tool):
        agent = create_agent(frameworks.create_langchain_model("Go"), [tool])
        return partial(agent.ainvoke, {"messages": "Go"})

    def create_openai_run(tool):
        create_lead = partial(agents.Agent, name="Lead", tools=[tool])
        return lambda: agents.Runner.run(
            create_lead(model=frameworks.create_openai_model("Go")), ""
        )

    openai_tools = openai_agents.grok_tool(grok), agents.function_tool(grok_build)
    return {
        "pydantic-ai tool": map(create_pydantic_run, (grok_tool(grok), grok_build)),
        "LangChain tool": map(create_langchain_run, (langchain.grok_tool(grok), grok_build)),
        "OpenAI Agents tool": map(create_openai_run, openai_tools),
    }


def create_run_pairs(grok, storage):
    """The baseline is `Grok.run`, or a loop over `Grok.stream`."""
    run, stream = partial(grok.run, "Go"), partial(read_stream, partial(grok.stream, "Go"))
    model, chat_model = GrokBuildModel(grok), langchain.ChatGrokBuild(grok=grok)
    messages = [pydantic_ai.ModelRequest.user_text_prompt("Go")]
    traced_grok = opentelemetry.instrument(grok, tracer_provider=TracerProvider())
    activity = temporal.grok_activity(grok, storage=storage)

    async def stream_model():
        async with direct.model_request_stream(model, messages) as response:
            await read_stream(lambda: response)

    return {
        "`GrokBuildModel`": (partial(direct.model_request, model, messages), run),
        "`GrokBuildModel`, streamed": (stream_model, stream),
        "`ChatGrokBuild`": (partial(chat_model.ainvoke, "Go"), run),
        "`ChatGrokBuild`, streamed": (
            partial(read_stream, partial(chat_model.astream, "Go")),
            stream,
        ),
        "OpenTelemetry": (partial(traced_grok.run, "Go"), run),
        "Temporal activity": (
            lambda: ActivityEnvironment().run(activity, temporal.GrokRequest("Go")),
            run,
        ),
    }


def measure_integrations():
    logging.disable()  # One integration warns about the input that has no usage.
    inputs = {
        "An answer": (ROOT / "fixtures/streams/answer.jsonl").read_bytes(),
        "Thoughts and five tools": (ROOT / "fixtures/streams/tools.jsonl").read_bytes(),
        "1,000,000 deltas": b"".join(generate_deltas(1_000_000)) + END_LINE,
    }
    rows = {}
    for data in inputs.values():
        with tempfile.TemporaryDirectory() as directory:
            grok = create_grok(create_player(directory, data)).replace(protocol="headless")
            pairs = create_tool_pairs(grok) | create_run_pairs(grok, directory)
            for name, pair in pairs.items():
                contenders = {call: time_async(call, backends=["asyncio"]) for call in pair}
                duration, baseline = measure_medians(contenders, 1).values()
                cell = f"{format_duration(duration - baseline)} ({duration / baseline:.2f}x)"
                rows.setdefault(name, [name]).append(cell)
    print_table(["", *inputs], rows.values())
