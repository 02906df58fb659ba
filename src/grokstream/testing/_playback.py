"""Answers requests from a recording, with its paths and ids mapped to those of the new run."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ._recording import WORKSPACE_PATH, RecordedReply, RecordedSession, Recording
from ._request import Request, get_tool_results
from ._script import Reply

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_TASK_ID = rf"(?:<task-id>|(?:task|subagent)_id: )({_UUID})"
_SYNTHETIC_REQUEST_IDS = ("task-completed-", "subagent-completed-")


class Playback:
    """Routes each request to its recorded session, so that subagents can run in any order."""

    def __init__(self, recording: Recording, home: Path, workspace: Path) -> None:
        self._sessions = recording.sessions
        self._home = home
        self._workspace = str(workspace)
        self._session_by_new_id: dict[str, RecordedSession] = {}
        self._last_results: dict[str, list[str]] = {}
        self._new_ids: dict[str, str] = {}
        old_home = re.escape(recording.home) if recording.home else r"/[^\s\"']*"
        workspaces = sorted(recording.workspaces, key=len, reverse=True)
        old_workspace = "|".join(map(re.escape, workspaces)) or "(?!)"
        self._pattern = re.compile(
            rf"(?P<id>{_UUID})|(?<![\w.~-])(?:{old_home}/sessions/[^/\s]+/(?P<session>{_UUID})"
            rf"|(?:{old_workspace})(?![\w-]|\.\w))"
        )

    @property
    def unused_replies(self) -> list[Reply]:
        """Excludes synthetic turns: whether the CLI starts one depends on timing."""
        replies = (reply for session in self._sessions for reply in session.replies)
        return [reply.build_reply() for reply in replies if not reply.is_synthetic]

    def pop_reply(self, request: Request) -> Reply | None:
        """Return the next reply of the request's session, or `None` if it has no more."""
        session = self._select_session(request)
        self._map_ids(self._last_results.pop(session.session_id, []), request)
        is_synthetic = request.headers["x-grok-req-id"].startswith(_SYNTHETIC_REQUEST_IDS)
        for index, recorded in enumerate(session.replies):
            if recorded.is_synthetic == is_synthetic:
                del session.replies[index]
                self._last_results[session.session_id] = recorded.results
                return self._translate_reply(recorded)
        return Reply(["The background task has finished."]) if is_synthetic else None

    def _select_session(self, request: Request) -> RecordedSession:
        new_id = request.headers["x-grok-session-id"]
        if new_id not in self._session_by_new_id:
            main, *subagents = self._sessions
            user_texts = request.texts("user")
            started = self._session_by_new_id.values()
            candidates = (
                subagent
                for subagent in subagents
                if started and subagent not in started
                if self._translate(subagent.prompt) in user_texts
            )
            session = self._session_by_new_id[new_id] = next(candidates, main)
            self._new_ids[session.session_id] = new_id
            if session is main and (path := WORKSPACE_PATH.search("\n".join(user_texts))):
                self._workspace = path[1]
        return self._session_by_new_id[new_id]

    def _map_ids(self, old_results: list[str], request: Request) -> None:
        """Learn the new ids of tasks and subagents, which later calls pass as arguments."""
        if not old_results:
            return
        new_results = get_tool_results(request)[-len(old_results) :]
        for old, new in zip(old_results, new_results, strict=False):
            # Only the CLI's own ids: another UUID that differs is a regression to expose.
            old_id, new_id = (re.search(_TASK_ID, result) for result in (old, new))
            if old_id and new_id:
                self._new_ids[old_id[1]] = new_id[1]

    def _translate_reply(self, recorded: RecordedReply) -> Reply:
        calls = [replace(c, arguments=self._translate(c.arguments)) for c in recorded.calls]
        return replace(recorded, text=self._translate(recorded.text), calls=calls).build_reply()

    def _translate(self, value: Any) -> Any:
        """Replace the old paths and ids in each string of a JSON value."""
        if isinstance(value, dict):
            return {key: self._translate(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._translate(item) for item in value]
        return self._pattern.sub(self._get_replacement, value) if isinstance(value, str) else value

    def _get_replacement(self, match: re.Match[str]) -> str:
        if old_id := match["id"]:
            return self._new_ids.get(old_id, old_id)
        if old_id := match["session"]:
            # The fallback keeps a call out of the home directory of the recorded run.
            new_id = self._new_ids.get(old_id, old_id)
            return str(next(self._home.glob(f"sessions/*/{new_id}"), self._home / new_id))
        return self._workspace
