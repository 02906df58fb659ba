"""A pydantic-ai agent that delegates to Grok Build: python pydantic_ai_agent.py PROVIDER:MODEL"""

import asyncio
import sys

from pydantic_ai import Agent

from grokstream import Grok
from grokstream.integrations.pydantic_ai import grok_tool


async def main(model):
    agent = Agent(model, tools=[grok_tool(Grok(), persist_session=True)])
    result = await agent.run("How is this repository tested?")
    print(result.output, result.usage)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
