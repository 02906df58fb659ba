"""Answers a framework's model requests, each in the session that its history continues."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from grokstream import (
    Agent,
    Error,
    Grok,
    RunError,
    RunResult,
    SessionError,
    Text,
    Thought,
    ToolCall,
    ToolResult,
)

from .._shared import AGENT_NAME, Checkpoint, OnResult, get_reported_model, get_requested_model
from .request import ChatMessage, ChatRequest, FunctionCall, build_prompt
from .text import ResponseText
from .turn import Turn

DEFAULT_TOOL_TIMEOUT = 300.0
MAX_SUSPENDED_TURNS = 64
MAX_CHECKPOINTS = 1024

_MISSING_CALL = Error("`tool_choice` requires a tool call, but the model made none.", "protocol")


class ChatResponse(msgspec.Struct, frozen=True):
    """
    Attributes:
        text: The text that has not been streamed.
        result: The turn's result, or `None` if it is suspended at `calls`. The CLI reports usage
            only there, for the whole turn. The only possible error is of the kind `"schema"`,
            which the frameworks handle themselves.
    """

    text: str
    calls: list[FunctionCall]
    result: RunResult[Any] | None
    model_name: str


type ChatEvent = Text | Thought | ToolCall | ToolResult | ChatResponse


class Bridge:
    """The state of one model object. Each entry is removed by the request that continues it."""

    def __init__(self, grok: Grok, tool_timeout: float, on_result: OnResult) -> None:
        if not isinstance(grok, Grok):
            raise TypeError(f"`grok` must be a Grok, not {type(grok).__name__}")
        if not tool_timeout > 0:
            raise ValueError(f"`tool_timeout` must be above 0, not {tool_timeout!r}")
        self.model_name = get_requested_model(grok) or AGENT_NAME
        self._grok = grok
        self._tool_timeout = tool_timeout
        self._on_result = on_result
        self._checkpoints: dict[bytes, Checkpoint] = {}
        self._suspended_turns: dict[bytes, tuple[Turn, ResponseText]] = {}
        self._connections: dict[asyncio.AbstractEventLoop, _Connection] = {}
        weakref.finalize(self, _cancel_turns, self._suspended_turns)

    async def enter(self) -> None:
        """Keep a warm CLI for this event loop's requests, until as many calls of `exit`."""
        connection = self._connections.setdefault(asyncio.get_running_loop(), _Connection())
        connection.entry_count += 1
        try:
            async with connection.lock:
                if connection.agent is None:
                    manager = self._grok.connect()
                    connection.agent = await connection.stack.enter_async_context(manager)
        except BaseException:
            await self.exit()
            raise

    async def exit(self) -> None:
        loop = asyncio.get_running_loop()
        connection = self._connections[loop]
        connection.entry_count -= 1
        if connection.entry_count == 0:
            del self._connections[loop]
            async with connection.stack:
                for turn in _cancel_turns(self._suspended_turns):
                    await turn.aclose()

    async def get_response(self, request: ChatRequest) -> ChatResponse:
        """Return a response whose text is the model's last message."""
        (response,) = [event async for event in self.stream_response(request, is_live=False)]
        assert isinstance(response, ChatResponse)
        return response

    async def stream_response(
        self, request: ChatRequest, *, is_live: bool = True
    ) -> AsyncGenerator[ChatEvent]:
        """Yield the events of one response if `is_live`, and then the `ChatResponse`.

        Raises `RunError` if the turn fails, and `StreamDivergedError`.
        """
        _, history, new_messages = request.split_messages()
        turn, text = await self._find_turn(request, history, new_messages, is_live)
        # With these, only the end of the turn shows which message is the answer.
        is_deferred = request.schema is not None or self._grok.verify or self._grok.hooks.stop
        text.start_response(is_live=is_live and not is_deferred)
        try:
            async with contextlib.aclosing(turn.read_response()) as events:
                async for event in events:
                    if delta := text.add_event(event):
                        yield Text(delta)
                    elif is_live and isinstance(event, Thought | ToolCall | ToolResult):
                        yield event
            _check_result(request, turn.result)
            streamed_text, final_text = text.finish_response(turn.result)
        except GeneratorExit:  # It cannot wait: a loop's shutdown closes nested generators at once.
            turn.cancel()
            raise
        except BaseException:
            await turn.aclose()
            raise
        message = ChatMessage("assistant", [streamed_text, final_text], turn.calls)
        self._store_turn(request.compute_key([*history, *new_messages, message]), turn, text)
        model_name = get_reported_model(turn.result.usage if turn.result else None)
        model_name = model_name or request.settings.get("model", self.model_name)
        yield ChatResponse(final_text, turn.calls, turn.result, model_name)

    async def _find_turn(
        self,
        request: ChatRequest,
        history: list[ChatMessage],
        new_messages: list[ChatMessage],
        is_live: bool,
    ) -> tuple[Turn, ResponseText]:
        """Resume a suspended turn, else continue a session, else send the whole history."""
        key, options = request.compute_key(history), dict[str, Any]()
        if suspended := self._suspended_turns.pop(key, None):
            if suspended[0].resume(request, new_messages):
                return suspended
            await suspended[0].aclose()
        if new_messages and (checkpoint := self._checkpoints.pop(key, None)):
            with contextlib.suppress(SessionError):
                options, history = await checkpoint.load_options(self._grok), []
        prompt, attachments = build_prompt(history + new_messages)
        turn = Turn(request, self._tool_timeout)
        stream = self._create_runner(request, turn, is_live).stream(
            prompt,
            schema=request.schema,
            check=False,
            activity=True,
            merge_text=True,
            attachments=attachments,
            **options,
        )
        turn.start(stream, self._on_result)
        return turn, ResponseText(has_schema=request.schema is not None)

    def _create_runner(self, request: ChatRequest, turn: Turn, is_live: bool) -> Grok | Agent[Grok]:
        grok, changes = self._grok, dict(request.settings)
        if rules := request.build_rules():
            changes["rules"] = f"{grok.rules}\n\n{rules}" if grok.rules else rules
        if turn.functions:
            changes["functions"] = [*grok.functions, *turn.functions]
        connection = self._connections.get(asyncio.get_running_loop())
        if connection and connection.agent:
            return connection.agent.replace(**changes)
        if is_live and grok.protocol == "auto":
            # Only ACP marks a retry in time, and separates a subagent's text.
            with contextlib.suppress(ValueError):  # Another setting needs the headless protocol.
                grok = grok.replace(protocol="acp")
        return grok.replace(**changes)

    def _store_turn(self, key: bytes, turn: Turn, text: ResponseText) -> None:
        """Above a limit the oldest entry is removed, so its history will be sent whole."""
        if turn.result is None:
            self._suspended_turns[key] = turn, text
            for old_key in list(self._suspended_turns)[:-MAX_SUSPENDED_TURNS]:
                if entry := self._suspended_turns.pop(old_key, None):
                    entry[0].cancel()
        elif checkpoint := Checkpoint.from_result(turn.result):
            self._checkpoints[key] = checkpoint
            for old_key in list(self._checkpoints)[:-MAX_CHECKPOINTS]:
                self._checkpoints.pop(old_key, None)


class _Connection:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.stack = contextlib.AsyncExitStack()
        self.agent: Agent[Grok] | None = None
        self.entry_count = 0


def _cancel_turns(entries: dict[bytes, tuple[Turn, ResponseText]]) -> list[Turn]:
    turns = [entry[0] for key in list(entries) if (entry := entries.pop(key, None))]
    for turn in turns:
        turn.cancel()
    return turns


def _check_result(request: ChatRequest, result: RunResult[Any] | None) -> None:
    if result and result.ok and request.requires_call:
        result = msgspec.structs.replace(result, ok=False, error=_MISSING_CALL)
    if result and result.error and result.error.kind != "schema":
        raise RunError(f"Grok Build failed ({result.error.kind}): {result.error.message}", result)
