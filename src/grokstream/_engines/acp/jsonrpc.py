"""JSON-RPC over the stdin and stdout of a CLI."""

import itertools
from collections.abc import Callable
from typing import Any

import anyio
from msgspec import Raw

from ..._process.supervised import SupervisedProcess
from ..._process.tasks import start_background_task
from ..._protocol.acp.messages import Message, encode_message
from ..._protocol.framing import Json
from ..._protocol.records import Outcome

METHOD_NOT_FOUND = -32601
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002


class JsonRpcError(Exception):
    """An error response, from the CLI or to it."""

    def __init__(self, code: object, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


class ProcessExitedError(Exception):
    """The CLI has exited, or has been stopped."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error and outcome.error.message)
        self.outcome = outcome


class JsonRpcPeer:
    """Writes messages without blocking, and matches responses to calls.

    Attributes:
        outcome: Why the CLI is gone, or `None` while it runs.
    """

    def __init__(self, process: SupervisedProcess, on_send: Callable[[bytes], None]) -> None:
        self.outcome: Outcome | None = None
        self._process = process
        self._on_send = on_send
        self._call_ids = itertools.count(1)
        self._responses: dict[object, anyio.Future[Message | None]] = {}
        self._write_buffer = bytearray()

    @property
    def has_pending_calls(self) -> bool:
        return bool(self._responses)

    async def call(self, method: str, params: Json) -> Raw:
        """Return the result, or raise `JsonRpcError` or `ProcessExitedError`."""
        response = None
        if self.outcome is None:
            call_id = next(self._call_ids)
            future = self._responses[call_id] = anyio.Future()
            try:
                self.send(id=call_id, method=method, params=params)
                response = await future
            finally:
                self._responses.pop(call_id, None)
        if response is None:
            raise ProcessExitedError(self.outcome or Outcome())
        if response.error is None:
            return response.result
        error = response.error if isinstance(response.error, dict) else {"data": response.error}
        raise JsonRpcError(error.get("code"), str(error.get("message", "")), error.get("data"))

    def send(self, **fields: Any) -> None:
        if self.outcome is None:
            self._on_send(line := encode_message(**fields))
            is_flushing = bool(self._write_buffer)
            self._write_buffer += line
            if not is_flushing:
                del self._write_buffer[: self._process.write(self._write_buffer)]
                if self._write_buffer:
                    start_background_task(self._process.drain_buffer, self._write_buffer)

    def handle_response(self, response: Message) -> None:
        if future := self._responses.pop(response.id, None):
            future.return_value = response

    def close(self, outcome: Outcome) -> None:
        """Fail every pending and later call."""
        self.outcome = self.outcome or outcome
        while self._responses:
            self._responses.popitem()[1].return_value = None
