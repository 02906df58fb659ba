"""Each framework's agent loop, with a fake model that calls the tool for each prompt in turn."""

import os
from dataclasses import dataclass, field
from typing import Any

import agents
import agents.testing
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from grokstream.integrations import langchain, openai_agents
from grokstream.integrations.pydantic_ai import GrokProgress, grok_tool

agents.set_tracing_disabled(True)
os.environ["LANGSMITH_TRACING"] = "false"


@dataclass
class Outcome:
    """The tool's outputs to the calling model, and the framework's record of the runs."""

    outputs: list[str]
    failed: bool
    usage: Any
    events: list = field(default_factory=list)


def create_pydantic_model(*prompts):
    def create_part(messages):
        if (index := len(messages) // 2) < len(prompts):
            return pydantic_ai.ToolCallPart("grok_build", {"prompt": prompts[index]})
        return pydantic_ai.TextPart("Done")

    def respond(messages, _):
        usage = pydantic_ai.RequestUsage(input_tokens=1)
        return pydantic_ai.ModelResponse([create_part(messages)], usage=usage)

    async def stream_response(messages, _):
        part = create_part(messages)
        is_text = isinstance(part, pydantic_ai.TextPart)
        yield part.content if is_text else {0: DeltaToolCall("grok_build", part.args_as_json_str())}

    return FunctionModel(respond, stream_function=stream_response)


class ToolCallingModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self

    def _generate(self, *args, **kwargs):
        result = super()._generate(*args, **kwargs)
        result.generations[0].message = result.generations[0].message.model_copy()
        return result


def create_langchain_model(*prompts):
    calls = [
        {"name": "grok_build", "args": {"prompt": prompt}, "id": str(index)}
        for index, prompt in enumerate(prompts)
    ]
    responses = [AIMessage("", tool_calls=[call]) for call in calls]
    return ToolCallingModel(responses=[*responses, AIMessage("Done")])


def create_openai_model(*prompts):
    steps = [
        [agents.testing.function_call("grok_build", {"prompt": prompt}, call_id=str(index))]
        for index, prompt in enumerate(prompts)
    ]
    return agents.testing.ScriptedModel([*steps, [agents.testing.assistant_message("Done")]])


class PydanticAiDriver:
    def __init__(self, grok, **options):
        self.tool = grok_tool(grok, **options)

    async def run(self, *prompts):
        events = []

        async def collect_events(_, stream):
            events.extend([item.event async for item in stream if isinstance(item, GrokProgress)])

        agent = pydantic_ai.Agent(create_pydantic_model(*prompts), tools=[self.tool])
        result = await agent.run("Go", event_stream_handler=collect_events)
        messages = result.all_messages()
        own_usage = sum((message.usage for message in messages[1::2]), pydantic_ai.RunUsage())
        parts = [message.parts[0] for message in messages[2::2]]
        outputs = [str(part.content) for part in parts]
        return Outcome(outputs, parts[-1].outcome != "success", result.usage - own_usage, events)


class LangChainDriver:
    def __init__(self, grok, **options):
        self.tool = langchain.grok_tool(grok, **options)

    async def run(self, *prompts):
        agent = create_agent(create_langchain_model(*prompts), [self.tool])
        handler = UsageMetadataCallbackHandler()
        arguments = {"messages": "Go"}, {"callbacks": [handler]}
        items = await self.collect_items(agent, *arguments, stream_mode=["custom", "messages"])
        messages = [item[0] for mode, item in items if mode == "messages"]
        assert len(messages) == 2 * len(prompts) + 1
        results = [message for message in messages if isinstance(message, ToolMessage)]
        outputs = [message.text for message in results]
        events = [item for mode, item in items if mode == "custom"]
        return Outcome(outputs, results[-1].status == "error", handler.usage_metadata, events)

    async def collect_items(self, agent, *arguments, **options):
        return [item async for item in agent.astream(*arguments, **options)]


class LangChainSyncDriver(LangChainDriver):
    async def collect_items(self, agent, *arguments, **options):
        return list(agent.stream(*arguments, **options))


class OpenAiAgentsDriver:
    def __init__(self, grok, **options):
        self.events = []
        self.tool = openai_agents.grok_tool(grok, on_event=self.events.append, **options)

    async def run(self, *prompts):
        agent = agents.Agent(name="Lead", model=create_openai_model(*prompts), tools=[self.tool])
        result = await agents.Runner.run(agent, "Go")
        outputs = [item.output for item in result.new_items[1::2]]
        failed = outputs[-1].startswith("An error occurred")
        return Outcome(outputs, failed, result.context_wrapper.usage, self.events)
