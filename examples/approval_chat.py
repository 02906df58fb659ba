"""A chat server for several users on one CLI process: python approval_chat.py 8765

Connect with `nc 127.0.0.1 8765`. The agent asks before it changes anything. A line typed during a
turn steers it, and `/stop` interrupts it. Conversations are saved after each turn, and continue
after a restart. There is no authentication: whoever can connect can use any name, and approve.
"""

import contextlib
import json
import re
import sys
from functools import partial
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from grokstream import Grok, GrokError, Snapshot, Text, TextReset, ToolProgress

STATE_DIRECTORY = Path.home() / ".local/state/approval_chat"  # Outside the agent's workspace.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MAX_LINE_SIZE = 16_384
CONNECTION_ERRORS = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound)


class Client:
    """One user's connection, and the callbacks through which the agent reaches that user."""

    def __init__(self, socket):
        self.pending_reply = None
        self._socket = socket
        self._reader = BufferedByteReceiveStream(socket)
        self._send_lock = anyio.Lock()
        self._question_lock = anyio.Lock()  # The model can call several tools at once.

    async def send_text(self, text):
        with contextlib.suppress(*CONNECTION_ERRORS):
            async with self._send_lock:
                await self._socket.send(CONTROL_CHARACTERS.sub("", text).encode())

    async def read_line(self):
        """Return `None` once the user has disconnected."""
        with contextlib.suppress(*CONNECTION_ERRORS):
            line = await self._reader.receive_until(b"\n", MAX_LINE_SIZE)
            return line.decode(errors="ignore").strip()

    async def request_reply(self, question):
        async with self._question_lock:
            self.pending_reply = reply = anyio.Future()
            try:
                await self.send_text(f"\n{question} ")
                return await reply
            finally:
                self.pending_reply = None

    async def approve_call(self, call):
        reply = await self.request_reply(f"Allow {call.name} {json.dumps(call.input)}? [y/N]")
        return reply.lower() == "y"

    async def answer_question(self, question):
        return await self.request_reply(f"{question.text} [{', '.join(question.options)}]")

    async def show_event(self, event):
        match event:
            case Text(text) | ToolProgress(output=text):
                await self.send_text(text)
            case TextReset(text):
                await self.send_text(f"\n[Discard this turn's text so far.]\n{text}")


async def run_conversation(agent, client, path):
    async def run_turn(prompt):
        try:
            result = await chat.run(prompt, check=False, activity=True, on_event=client.show_event)
            await (await chat.capture()).save(path)
            status = "" if result.ok else f"[{result.error.message}]\n"
        except GrokError as error:
            status = f"[{error}]\n"
        await client.send_text(f"\n{status}> ")

    # Unlike `resume`, `fork` also accepts a snapshot that a killed server failed to update.
    snapshot = await Snapshot.load(path) if path.exists() else None
    callbacks = {"approve": client.approve_call, "on_question": client.answer_question}
    async with agent.conversation(fork=snapshot, **callbacks) as chat:
        await client.send_text("> ")
        async with anyio.create_task_group() as turns:
            while (line := await client.read_line()) is not None:
                if line == "/stop":
                    await chat.interrupt()
                elif reply := client.pending_reply:
                    reply.return_value, client.pending_reply = line, None
                elif line:
                    try:
                        await chat.steer(line)
                    except GrokError:  # No turn is running.
                        turns.start_soon(run_turn, line)
            await chat.interrupt()


async def serve_client(agent, connected_names, socket):
    async with socket:
        client = Client(socket)
        await client.send_text("Name: ")
        name = (await client.read_line() or "").lower()
        if not re.fullmatch(r"[a-z0-9_-]{1,32}", name) or name in connected_names:
            await client.send_text("That name is in use, or is not 1 to 32 of a-z, 0-9, _ and -.\n")
            return
        connected_names.add(name)
        try:
            await run_conversation(agent, client, STATE_DIRECTORY / f"{name}.groksession")
        except* (GrokError, OSError) as errors:  # The other users continue.
            await client.send_text(f"[{errors.exceptions[0]}]\n")
        finally:
            connected_names.remove(name)


async def main(port):
    STATE_DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    async with listener, Grok().connect() as agent:
        await listener.serve(partial(serve_client, agent, set()))


if __name__ == "__main__":
    anyio.run(main, int(sys.argv[1]))
