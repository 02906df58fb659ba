"""Run xAI's Grok Build CLI from async Python."""

from ._client.agent import Agent
from ._client.batch import Job
from ._client.conversation import Conversation
from ._client.grok import Grok
from ._client.stream import Stream
from ._client.sync import SyncStream
from ._protocol.headless.saved import parse_line, reduce
from ._sessions.snapshot import Snapshot
from ._types.attachment import Attachment
from ._types.budget import Budget
from ._types.changes import ChangedFile, Changes
from ._types.errors import ApplyError, GrokError, GrokNotFound, SessionError
from ._types.events import (
    Compaction,
    Error,
    ErrorKind,
    Event,
    FileEdit,
    Plan,
    PlanStep,
    Question,
    Retry,
    SessionId,
    SubagentEnd,
    SubagentStart,
    Text,
    TextReset,
    Thought,
    ToolCall,
    ToolProgress,
    ToolResult,
    Verification,
)
from ._types.result import BatchError, Observer, RunError, RunResult
from ._types.sessions import ContextUsage, GrokInfo, Message, SessionInfo
from ._types.settings import Bubblewrap, Endpoint, Hooks
from ._types.usage import ModelUsage, Usage

__version__ = "0.2.0"

__all__ = [
    "Agent",
    "ApplyError",
    "Attachment",
    "BatchError",
    "Bubblewrap",
    "Budget",
    "ChangedFile",
    "Changes",
    "Compaction",
    "ContextUsage",
    "Conversation",
    "Endpoint",
    "Error",
    "ErrorKind",
    "Event",
    "FileEdit",
    "Grok",
    "GrokError",
    "GrokInfo",
    "GrokNotFound",
    "Hooks",
    "Job",
    "Message",
    "ModelUsage",
    "Observer",
    "Plan",
    "PlanStep",
    "Question",
    "Retry",
    "RunError",
    "RunResult",
    "SessionError",
    "SessionId",
    "SessionInfo",
    "Snapshot",
    "Stream",
    "SubagentEnd",
    "SubagentStart",
    "SyncStream",
    "Text",
    "TextReset",
    "Thought",
    "ToolCall",
    "ToolProgress",
    "ToolResult",
    "Usage",
    "Verification",
    "parse_line",
    "reduce",
]
