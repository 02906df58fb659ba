"""A turn of the CLI, divided into responses at its calls to the framework's tools.

Each of those tools is a function of the `Grok`. A call suspends the turn on a future, until the
framework's next request supplies the result.
"""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any

from grokstream import Event, RunResult, Stream, ToolCall, ToolResult

from .._shared import OnResult, invoke_optional, merge_deltas
from .request import FUNCTION_PREFIX, ChatMessage, ChatRequest, FunctionCall, ToolSpec

_PARALLEL_CALL_TIMEOUT = 0.5


class Turn:
    """
    Args:
        tool_timeout: Seconds after which a call without a result stops the turn.

    Attributes:
        functions: The request's tools, for `Grok.functions`.
        calls: The calls of the last response.
        result: Set when the last response has been read.
    """

    def __init__(self, request: ChatRequest, tool_timeout: float) -> None:
        self.functions = list(map(self._create_function, request.tools))
        self.calls: list[FunctionCall] = []
        self.result: RunResult[Any] | None = None
        self._schema = request.schema
        self._tool_timeout = tool_timeout
        self._tool_names = [FUNCTION_PREFIX + tool.function_name for tool in request.tools]
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue[Event | FunctionCall | None]()
        self._futures: dict[str, asyncio.Future[Any]] = {}
        self._announced_call_ids: set[str] = set()

    def start(self, stream: Stream[Any], on_result: OnResult) -> None:
        self._reader = self._loop.create_task(self._read_stream(stream, on_result))
        self._reader.add_done_callback(lambda _: self._queue.put_nowait(None))

    def resume(self, request: ChatRequest, messages: list[ChatMessage]) -> bool:
        """Return whether `messages` are exactly the results of `calls`, and if so deliver them."""
        call_ids = sorted(call.id for call in self.calls)
        if (
            self._loop is not asyncio.get_running_loop()
            or self._reader.done()
            or self._reader.cancelling()
            or self._schema != request.schema
            or call_ids != sorted(message.tool_call_id or "" for message in messages)
            or any(self._futures[call_id].done() for call_id in call_ids)
        ):
            return False
        for message in messages:
            parts = list(message.content)
            is_text = all(isinstance(part, str) for part in parts)
            output = "\n\n".join(map(str, parts)) if is_text else parts
            self._futures.pop(str(message.tool_call_id)).set_result(output)
        return True

    async def read_response(self) -> AsyncGenerator[Event]:
        """Yield events until there are `calls` or a `result`.

        The CLI announces all of a response's calls before it starts one, so their count is known.
        """
        self.calls = []
        while not self.calls or len(self.calls) < len(self._announced_call_ids):
            try:
                async with asyncio.timeout(_PARALLEL_CALL_TIMEOUT if self.calls else None):
                    item = await self._queue.get()
            except TimeoutError:  # The remaining calls will form the next response.
                return
            match item:
                case None:
                    self.calls, self.result = [], self._reader.result()
                    return
                case FunctionCall():
                    self.calls.append(item)
                case ToolCall(name="use_tool") if item.input.get("tool_name") in self._tool_names:
                    self._announced_call_ids.add(item.id)
                case ToolResult() if item.id in self._announced_call_ids:
                    self._announced_call_ids.remove(item.id)
                case _:
                    yield item

    def cancel(self) -> None:
        """Begin to stop the turn. This is safe in any thread, and after its loop has closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._cancel_reader)

    async def aclose(self) -> None:
        """Stop the turn. If it belongs to this event loop, wait until it has stopped."""
        self.cancel()
        if self._loop is asyncio.get_running_loop():
            await asyncio.wait([self._reader])

    def _cancel_reader(self) -> None:
        if not self._reader.cancelling():  # A second cancellation would interrupt the clean-up.
            self._reader.cancel()

    async def _read_stream(self, stream: Stream[Any], on_result: OnResult) -> RunResult[Any]:
        try:
            async with stream:
                async for first_event in stream:
                    for event in merge_deltas([first_event, *stream.arrived()]):
                        self._queue.put_nowait(event)
        finally:
            await invoke_optional(on_result, stream.result)
        return stream.result

    def _create_function(self, tool: ToolSpec) -> Callable[..., Any]:
        async def wait_for_result(**arguments: Any) -> Any:
            call = FunctionCall(f"call_{uuid.uuid4().hex}", tool.name, arguments)
            future = self._futures[call.id] = self._loop.create_future()
            self._queue.put_nowait(call)
            timer = self._loop.call_later(self._tool_timeout, self._cancel_reader)
            try:
                return await future
            finally:
                timer.cancel()

        wait_for_result.__name__, wait_for_result.__doc__ = tool.function_name, tool.description
        vars(wait_for_result)["parameters_schema"] = tool.parameters
        return wait_for_result
