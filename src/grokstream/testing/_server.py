"""The HTTP server on loopback that replaces the model and the hosted service."""

import contextlib
import itertools
import select
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgspec

from . import _chat_completions, _responses
from ._request import Request
from ._script import Reply

# The CLI rejects a compaction summary of under 500 characters.
_COMPACTION_SUMMARY = f"<summary>{'A scripted summary of the conversation. ' * 16}</summary>"
# One write for each delta would cost more than the CLI spends to parse it.
_EVENTS_PER_WRITE = 256
# Seconds for the CLI to forward the deltas before a `drop` closes the connection.
_DROP_DELAY = 0.05


class ModelServer(ThreadingHTTPServer):
    """Serves both model APIs. `get_reply` is called, in a thread, for each agent request."""

    request_queue_size = 512
    daemon_threads = False

    def __init__(
        self, get_reply: Callable[[Request], Reply], remote_settings: Mapping[str, Any] | None
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.get_reply = get_reply
        self.remote_settings = remote_settings
        self.requests: list[Request] = []
        self.side_requests: list[Request] = []
        self.script_errors: list[BaseException] = []
        self.call_ids = map("call-{}".format, itertools.count(1))
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._thread.start()

    def _accept_connections(self) -> None:
        while self.wait_readable(self.socket):
            self.handle_request()

    def wait_readable(self, peer: socket.socket, timeout: float | None = None) -> bool:
        """Wait until `peer` is readable. Return `False` after `timeout` seconds, or on `close`."""
        poll = select.poll()
        poll.register(peer, select.POLLIN)
        poll.register(self._stop_receiver, select.POLLIN)
        ready = [fd for fd, _ in poll.poll(None if timeout is None else timeout * 1000)]
        return ready == [peer.fileno()]

    def close(self) -> None:
        self._stop_sender.close()
        self._thread.join()
        self.server_close()
        self._stop_receiver.close()


class _Handler(BaseHTTPRequestHandler):
    server: ModelServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A cancelled run closes its connection.
            if self.server.wait_readable(self.connection):
                self.handle_one_request()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        if self.path.endswith("/settings") and self.server.remote_settings is not None:
            self._send_body(Reply(body=self.server.remote_settings))
        else:
            self._send_body(Reply(["not found"], status=404))

    def do_POST(self) -> None:
        size = int(self.headers.get("content-length", 0))
        body = self.rfile.read(size)
        if len(body) < size or not self.path.endswith(("/chat/completions", "/responses")):
            return self._send_body(Reply(["not found"], status=404))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(msgspec.json.decode(body), headers)
        try:
            reply = self._select_reply(request)
            events = self._encode_events(reply, request) if reply.status == 200 else []
        except BaseException as error:  # `pytest.fail` raises a BaseException.
            self.server.script_errors.append(error)
            reply, events = Reply([f"The script failed: {error!r}"], status=400), []
        if not events:
            return self._send_body(reply)
        if request.body.get("stream"):
            return self._send_stream(reply, events)
        # A client-side `web_search` requests the response object of the last event, unstreamed.
        last_event = msgspec.json.decode(events[-1].rpartition(b"data: ")[2])
        return self._send_body(Reply(body=last_event["response"]))

    def _select_reply(self, request: Request) -> Reply:
        is_compaction = request.headers.get("x-grok-req-id", "").startswith("xai-compact-")
        if is_compaction or "x-grok-turn-idx" not in request.headers:
            self.server.side_requests.append(request)
            return Reply([_COMPACTION_SUMMARY if is_compaction else "A scripted session"])
        self.server.requests.append(request)
        return self.server.get_reply(request)

    def _encode_events(self, reply: Reply, request: Request) -> list[bytes]:
        call_ids = self.server.call_ids
        if self.path.endswith("/responses"):
            return list(_responses.encode_reply(reply, call_ids, request.body["model"]))
        return list(_chat_completions.encode_reply(reply, call_ids))

    def _send_stream(self, reply: Reply, events: list[bytes]) -> None:
        headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self._send_headers(200, headers)
        batch_size = 1 if reply.delay else _EVENTS_PER_WRITE
        for batch in itertools.batched(events[:-1], batch_size, strict=False):
            if reply.delay and self.server.wait_readable(self.connection, reply.delay):
                return  # The CLI closed the connection.
            self._send_chunk(b"".join(batch))
        if reply.drop:
            self.server.wait_readable(self.connection, _DROP_DELAY)
        else:
            self._send_chunk(events[-1])
            self._send_chunk(b"")

    def _send_body(self, reply: Reply) -> None:
        body = reply.body
        if body is None:
            message = "".join(map(str, reply.text)) or "scripted failure"
            body = {"error": {"message": message, "type": "scripted"}}
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        headers = {
            "content-type": "text/html" if isinstance(body, bytes) else "application/json",
            "content-length": str(len(data)),
            "x-should-retry": "false",
        }
        headers |= {name.lower(): value for name, value in reply.headers.items()}
        self._send_headers(reply.status, headers)
        self.wfile.write(data)

    def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
