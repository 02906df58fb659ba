"""A LangChain agent that delegates to Grok Build: python langchain_agent.py PROVIDER:MODEL"""

import asyncio
import sys

from langchain.agents import create_agent

from grokstream import Grok
from grokstream.integrations.langchain import grok_tool


async def main(model):
    agent = create_agent(model, tools=[grok_tool(Grok(), persist_session=True)])
    state = await agent.ainvoke({"messages": "How is this repository tested?"})
    print(state["messages"][-1].text)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
