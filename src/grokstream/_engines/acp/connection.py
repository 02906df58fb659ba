"""One CLI process in ACP mode, and the routing of its messages to sessions."""

import contextlib
import logging
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Protocol

import anyio
import msgspec

from ..._process.context import ExecutionContext
from ..._process.scratch import ScratchDirectory
from ..._process.tasks import start_background_task
from ..._protocol import failures
from ..._protocol.acp import requests
from ..._protocol.acp.messages import Chunks, Message, Notification, decode_messages
from ..._protocol.acp.responses import AgentInfo, parse_error
from ..._protocol.framing import Framer, Json, LineTooLongError, decode_field
from ..._protocol.records import Outcome
from ..._types.events import Error
from ..process import log_lines, start_cli
from .jsonrpc import (
    INTERNAL_ERROR,
    METHOD_NOT_FOUND,
    JsonRpcError,
    JsonRpcPeer,
    ProcessExitedError,
)

HOOK_METHOD = "_x.ai/hooks/run"
HEARTBEAT_INTERVAL = 2.0
MAX_MISSED_HEARTBEATS = 10

# A wake-up costs more than a chunk does. So while chunks arrive less than `_FLOOD_INTERVAL` seconds
# apart, they are read every `_FLOOD_READ_DELAY` seconds.
_FLOOD_INTERVAL = 0.0006
_FLOOD_READ_DELAY = 0.001
_MAX_DELAYED_SIZE = 48 * 1024  # After a larger read, a delay would block the CLI's writes.

_log = logging.getLogger("grokstream")
_HOOK_TIMER = "the event loop was blocked until a permission check was about to expire"
_HOOK_DENIAL = {"decision": "deny", "reason": "The call was not approved."}


class Listener(Protocol):
    """A session that is loaded in the CLI."""

    @property
    def callback_context(self) -> Context: ...

    def handle_chunks(self, chunks: Chunks) -> None: ...
    def handle_notification(self, method: str, notification: Notification, size: int) -> None: ...
    async def handle_request(self, method: str, params: Json) -> Json | None: ...


class _InitializeResponse(msgspec.Struct):
    meta: AgentInfo = msgspec.field(default_factory=AgentInfo, name="_meta")


class Connection:
    """One task reads every message and waits for no consumer, so no run can delay another.

    Attributes:
        listeners: By the id of each loaded session, and of each of its subagents.
        info: The response to `initialize`, once `wait_ready` has returned.
    """

    def __init__(self, context: ExecutionContext) -> None:
        self.context = context
        self.listeners: dict[str, Listener] = {}
        self.info = AgentInfo()
        self.scratch = ScratchDirectory()
        self.had_login = context.has_login()
        self.is_retired = False
        argv = [context.find_executable(), *requests.build_arguments(context.settings)]
        self._process = start_cli(context, argv, self.scratch, writable_stdin=True)
        self.peer = JsonRpcPeer(self._process, partial(log_lines, context, "Sent"))
        self._ready = anyio.Event()
        self._exited = anyio.Event()
        self._missed_heartbeat_count = 0
        self._hook_start_times: dict[object, float] = {}
        for task in (self._initialize, self._receive_messages, self._monitor_health):
            start_background_task(task, context=Context())

    async def wait_ready(self) -> None:
        """Wait for the initialization. Raises `ProcessExitedError` if the CLI is gone."""
        if not self._ready.is_set():
            await self._ready.wait()
        if self.peer.outcome:
            raise ProcessExitedError(self.peer.outcome)

    async def ping(self) -> None:
        """Wait for one round trip. Raises `ProcessExitedError` if the CLI is gone."""
        with contextlib.suppress(JsonRpcError):
            await self.peer.call("_grokstream/ping", {})

    def remove_listener(self, listener: Listener) -> None:
        self.listeners = {key: item for key, item in self.listeners.items() if item is not listener}
        if not self.listeners:
            self._process.kill_orphans()  # Only now is it certain that no session owns them.
            self._process.cancel_timer("hook")
            if self.is_retired:
                self.stop()

    def retire(self) -> None:
        """Stop as soon as no session is loaded."""
        self.is_retired = True
        if not self.listeners:
            self.stop()

    def stop(self, error: Error = failures.CANCELLED) -> None:
        """Kill the CLI, and fail every pending call with `error`."""
        self.peer.close(Outcome(error=error))
        self._process.stop()

    async def wait_exited(self) -> str:
        """Wait until every process has exited, and return the CLI's stderr."""
        await self._exited.wait()
        return self._process.exit.stderr if self._process.exit else ""

    def renew_hook_timer(self) -> None:
        """The CLI runs a tool whose hook times out, so the supervisor kills it before that."""
        now = anyio.current_time()
        elapsed = now - min(self._hook_start_times.values(), default=now)
        self._process.set_timer("hook", requests.HOOK_TIMEOUT - 10 - elapsed)

    async def _initialize(self) -> None:
        """Also sign in, if that needs no person. Otherwise each run fails as `auth`."""
        try:
            params = requests.build_initialize_params(self.context.settings)
            response = decode_field(await self.peer.call("initialize", params), _InitializeResponse)
            self.info = (response or _InitializeResponse()).meta
            if self.info.is_authenticated:
                params = {"methodId": self.info.default_auth_method_id, "_meta": {"headless": True}}
                await self.peer.call("authenticate", params)
        except JsonRpcError as error:
            self.stop(parse_error(error.code, str(error), error.data).error or failures.CANCELLED)
        except ProcessExitedError:
            pass
        finally:
            self._ready.set()

    async def _receive_messages(self) -> None:
        try:
            try:
                await self._dispatch_until_eof()
            except LineTooLongError as fault:
                self.stop(Error(str(fault), "protocol"))
            self._process.set_timer("stdout-closed", 1)
            process_exit = await self._process.wait()
            if process_exit.code is None:
                reason = _HOOK_TIMER if process_exit.reason == "hook" else process_exit.reason
                error = failures.create_termination_error(reason)
            else:
                error = failures.create_exit_error(process_exit.code, process_exit.stderr)
            self.peer.close(Outcome(error=error, stderr=process_exit.stderr))
        finally:
            self.stop()
            self._process.close()
            self._exited.set()

    async def _dispatch_until_eof(self) -> None:
        framer, delay, read_time = Framer(), 0.0, 0.0
        while data := await self._process.read(delay):
            self._missed_heartbeat_count = 0
            chunk_count = self._dispatch_lines(framer.feed(data))
            previous_time, read_time = read_time, monotonic()
            is_flood = read_time - previous_time < chunk_count * _FLOOD_INTERVAL
            is_pipe_filling = len(data) > _MAX_DELAYED_SIZE
            delay = _FLOOD_READ_DELAY if is_flood and not is_pipe_filling else 0

    def _dispatch_lines(self, lines: bytes) -> int:
        """Return the number of chunks. A variable of the reading task would retain a session."""
        log_lines(self.context, "Received", lines)
        chunk_count = 0
        for message in decode_messages(lines):
            if isinstance(message, Message):
                self._dispatch_message(message)
            elif listener := self.listeners.get(message.session_id):
                listener.handle_chunks(message)
                chunk_count += len(message.texts)
        return chunk_count

    def _dispatch_message(self, message: Message) -> None:
        if message.method is None:
            self.peer.handle_response(message)
        elif message.id is not None:
            params: Json = decode_field(message.params, dict) or {}
            key = params.get("hookCallbackId") or params.get("serverId") or params.get("sessionId")
            listener = self.listeners.get(str(key))
            context = listener.callback_context if listener else None
            start_background_task(self._serve_request, message, params, listener, context=context)
        elif (notification := decode_field(message.params, Notification)) and (
            listener := self.listeners.get(notification.session_id)
        ):
            listener.handle_notification(message.method, notification, len(message.params))

    async def _serve_request(
        self, request: Message, params: Json, listener: Listener | None
    ) -> None:
        result, error = None, {"code": METHOD_NOT_FOUND, "message": "Method not found"}
        is_hook = request.method == HOOK_METHOD
        if is_hook:
            self._hook_start_times[request.id] = anyio.current_time()
        try:
            if listener:
                result = await listener.handle_request(str(request.method), params)
        except JsonRpcError as fault:
            error = {"code": fault.code, "message": str(fault)}
        except anyio.get_cancelled_exc_class():
            self.stop()  # The event loop is closing, and a response would start a model request.
            raise
        except Exception:
            _log.exception("Could not serve the CLI's request %s", request.method)
            error = {"code": INTERNAL_ERROR, "message": "Internal error"}
        finally:
            self._hook_start_times.pop(request.id, None)
            if result is None and not is_hook:
                self.peer.send(id=request.id, error=error)
            else:  # The CLI runs a tool whose hook returns an error.
                self.peer.send(id=request.id, result=_HOOK_DENIAL if result is None else result)

    async def _monitor_health(self) -> None:
        """Count heartbeats, not seconds, so that a blocked loop or a suspend counts as one."""
        while not self._exited.is_set():
            with anyio.move_on_after(HEARTBEAT_INTERVAL):
                await self._exited.wait()
            if self.listeners:
                self.renew_hook_timer()
            if not self.peer.has_pending_calls:
                continue
            self._missed_heartbeat_count += 1
            if self._missed_heartbeat_count > MAX_MISSED_HEARTBEATS:
                self.stop(failures.create_termination_error("it stopped responding."))
            elif self._missed_heartbeat_count > 1:
                self.peer.send(id="heartbeat", method="_grokstream/ping", params={})
