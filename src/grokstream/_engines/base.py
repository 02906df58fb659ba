"""The interface that the headless and the ACP engine implement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import anyio

from .._protocol.records import Record
from .._protocol.schema import Schema
from .._sessions.session import Session
from .._types.errors import GrokError
from .._types.events import Error
from .prompt import Block, build_text_blocks

FOLLOW_UP_PREFIX = "[grokstream] "
"""The start of a prompt that is grokstream's own, and continues the work of the previous turn."""

_MAX_INLINE_PROMPT_LENGTH = 64 * 1024


class ClosedError(GrokError):
    """The agent or the conversation has been closed, so it takes no more turns."""


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    prompt: str
    attachment_blocks: Sequence[Block] = ()
    schema: Schema | None = None
    timeout: float | None = None
    """The seconds that remain of the `timeout` setting."""
    activity: bool = False
    merge_text: bool = False
    """Whether the text deltas of one read may be merged."""
    has_listener: bool = True
    """Whether anybody receives the events as they happen."""
    is_last: bool = True
    """Whether the session closes with this turn."""
    is_follow_up: bool = False
    """Whether the prompt has `FOLLOW_UP_PREFIX`."""

    async def build_blocks(self, cwd: str) -> list[Block]:
        """Call this just before sending: whether `@name` is a file can change."""
        arguments = (self.prompt, cwd, self.attachment_blocks)
        if self.attachment_blocks or len(self.prompt) > _MAX_INLINE_PROMPT_LENGTH:
            return await anyio.to_thread.run_sync(build_text_blocks, *arguments)
        return build_text_blocks(*arguments)


class Turn(Protocol):
    """One prompt and the agent's work on it. Its timeouts apply even if nobody reads."""

    async def start(self) -> None:
        """Open the session if necessary, and begin the work."""

    async def read(self) -> list[Record]:
        """Return the next records. The last record of the turn is an `Outcome`."""

    def interrupt(self, error: Error) -> None:
        """Begin to stop the work. `read` continues to the `Outcome`, which has `error`."""

    async def wait(self) -> None:
        """Wait until the interrupted work has stopped."""

    def close(self, error: Error) -> list[Record]:
        """Stop without waiting, from any thread. Return the last records, which have `error`."""


class EngineSession(Protocol):
    """A session in an engine. It holds the session's lock, and runs one turn at a time."""

    async def open(self) -> None:
        """Lock the session, and restore its snapshot. Only the first call has an effect."""

    def create_turn(self, request: TurnRequest) -> Turn:
        """Validate `request`, and start nothing."""

    async def stop_background_tasks(self) -> None:
        """End whatever the last turn left running. The session can take another turn."""

    async def aclose(self) -> None:
        """End the session's work and release its lock, even if the caller is cancelled."""


class Engine(Protocol):
    def create_session(self, session: Session) -> EngineSession: ...
