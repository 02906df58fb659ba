"""An OpenAI Agents SDK agent that delegates to Grok Build: python openai_agent.py MODEL"""

import asyncio
import sys

from agents import Agent, Runner

from grokstream import Grok
from grokstream.integrations.openai_agents import grok_tool


async def main(model):
    agent = Agent(name="Lead", model=model, tools=[grok_tool(Grok(), persist_session=True)])
    result = await Runner.run(agent, "How is this repository tested?")
    print(result.final_output, result.context_wrapper.usage.total_tokens)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
