"""A session's `updates.jsonl`. Unlike the history, that log is append-only."""

import os
import time
from collections.abc import Collection, Iterable, Iterator

import msgspec

from .._protocol.acp.messages import Meta, Update
from .._protocol.framing import Json, decode_field, decode_lines
from .transcript import UPDATES

_TYPE_KEY = b'"sessionUpdate":"'


class _Task(msgspec.Struct):
    task_id: str = ""
    command: str = ""
    cwd: str = ""
    output_file: str = ""


class _TaskUpdate(_Task):
    task_snapshot: _Task | None = None


class _Params[T](msgspec.Struct):
    update: T
    meta: Meta | None = msgspec.field(default=None, name="_meta")


class _Line[T](msgspec.Struct):
    params: _Params[T]


_decode_line = msgspec.json.Decoder(_Line[Update]).decode


def get_update_type(line: bytes) -> str | None:
    """Return the type of a complete line without decoding it, because a line can be large."""
    start = line.find(_TYPE_KEY)
    if start < 0 or not line.endswith(b"\n"):
        return None
    start += len(_TYPE_KEY)
    return line[start : line.find(b'"', start)].decode(errors="replace")


def decode_updates(lines: Iterable[bytes], update_types: Collection[str]) -> Iterator[Update]:
    """Yield the updates that have one of `update_types`, each with the `meta` of its line."""
    selected_lines = (line for line in lines if get_update_type(line) in update_types)
    for line in decode_lines(_decode_line, selected_lines):
        yield msgspec.structs.replace(line.params.update, meta=line.params.meta)


def complete_stale_tasks(directory: str | os.PathLike[str], session_id: str) -> None:
    """Log the end of each background command that was still running when the session was copied.

    A headless CLI deadlocks when it loads a session that has such a command.
    """
    with open(os.path.join(directory, UPDATES), "a+b") as file:
        file.seek(0)
        line, all_tasks, running_tasks = b"\n", dict[str, _Task](), dict[str, _Task]()
        for line in file:
            update_type = get_update_type(line)
            if update_type == "rewind_marker":  # The CLI can ignore any completion before it.
                running_tasks = dict(all_tasks)
            elif update_type in ("task_backgrounded", "task_completed") and (
                decoded := decode_field(msgspec.Raw(line), _Line[_TaskUpdate])
            ):
                if (task := decoded.params.update).task_snapshot:
                    running_tasks.pop(task.task_snapshot.task_id, None)
                else:
                    all_tasks[task.task_id] = running_tasks[task.task_id] = task
        if running_tasks and not line.endswith(b"\n"):
            file.write(b"\n")
        for task in running_tasks.values():
            file.write(msgspec.json.encode(_build_completion(session_id, task)) + b"\n")


def _build_completion(session_id: str, task: _Task) -> Json:
    timestamp = int(time.time())
    now = {"secs_since_epoch": timestamp, "nanos_since_epoch": 0}
    snapshot = {name: getattr(task, name) for name in _Task.__struct_fields__}
    snapshot |= {"start_time": now, "end_time": now, "output": "", "truncated": False}
    snapshot |= {"completed": True, "signal": "session_restart"}
    update = {"sessionUpdate": "task_completed", "task_snapshot": snapshot}
    params = {"sessionId": session_id, "update": update}
    return {"timestamp": timestamp, "method": "_x.ai/session/update", "params": params}
