"""Grok Build as a Temporal activity: `grok_activity` for workers, `run_grok` for workflows."""

from .._shared import needs_extra

with needs_extra("temporal"):
    from ._activity import grok_activity
    from ._payloads import GrokRequest, GrokResponse
    from ._workflow import run_grok

__all__ = ["GrokRequest", "GrokResponse", "grok_activity", "run_grok"]
