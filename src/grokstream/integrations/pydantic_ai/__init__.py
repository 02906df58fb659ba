"""Grok Build as a model or a tool of a pydantic-ai agent."""

from .._shared import needs_extra

with needs_extra("pydantic-ai"):
    from ._model import GrokBuildModel
    from ._tool import GrokCapabilityProgress, GrokProgress, grok_tool

__all__ = ["GrokBuildModel", "GrokCapabilityProgress", "GrokProgress", "grok_tool"]
