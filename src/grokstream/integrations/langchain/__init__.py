"""Grok Build as a chat model or a tool for LangChain and LangGraph."""

from .._shared import needs_extra

with needs_extra("langchain"):
    from ._model import ChatGrokBuild
    from ._tool import grok_tool

__all__ = ["ChatGrokBuild", "grok_tool"]
