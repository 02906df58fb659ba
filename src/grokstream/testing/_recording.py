"""Reads the model's replies from the transcripts in a snapshot."""

import io
import re
import zipfile
from typing import Any

import msgspec

from grokstream import Snapshot

from ._request import join_text
from ._script import Call, Reply

WORKSPACE_PATH = re.compile(r"^Workspace Path: (/.*)$", re.MULTILINE)


class RecordedReply(msgspec.Struct):
    """A reply, with the results that its tool calls had, in call order."""

    text: str
    thought: str
    calls: list[Call]
    results: list[str]
    is_synthetic: bool
    """It is part of a turn that a finished background task started."""

    def build_reply(self) -> Reply:
        hosted_calls = [call for call in self.calls if call.hosted]
        return Reply(
            [*hosted_calls, self.text] if self.text else hosted_calls,
            [call for call in self.calls if not call.hosted],
            [self.thought] if self.thought else [],
        )


class RecordedSession(msgspec.Struct):
    """The main session, whose `prompt` is `None`, or the session of a subagent."""

    session_id: str
    prompt: str | None
    replies: list[RecordedReply]


class Recording(msgspec.Struct):
    """The sessions, main one first, and the directories that their absolute paths refer to."""

    sessions: list[RecordedSession]
    workspaces: set[str]
    home: str | None

    @property
    def has_hosted_calls(self) -> bool:
        replies = (reply for session in self.sessions for reply in session.replies)
        return any(call.hosted for reply in replies for call in reply.calls)


def read_recording(snapshot: Snapshot) -> Recording:
    """Raise `ValueError` if compaction has removed replies from a transcript."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"`snapshot` must be a Snapshot, not {type(snapshot).__name__}.")
    with zipfile.ZipFile(io.BytesIO(snapshot.to_bytes())) as archive:
        names = archive.namelist()
        if any("/compaction_checkpoints/" in name for name in names):
            raise ValueError(
                f"Session {snapshot.session_id} cannot become a script: it was compacted, so its "
                "transcript lacks the earlier replies."
            )

        def read_json(name: str) -> Any:
            return msgspec.json.decode(archive.read(name))

        summary = read_json(f"{snapshot.session_id}/summary.json")
        workspaces = {read_json("manifest.json")["cwd"]}
        subagents = [read_json(n) for n in names if re.search(r"/subagents/[^/]+/meta\.json$", n)]
        subagents.sort(key=lambda subagent: subagent.get("started_at", ""))
        prompts = {snapshot.session_id: None}
        prompts |= {subagent["child_session_id"]: subagent["prompt"] for subagent in subagents}
        sessions = []
        for session_id, prompt in prompts.items():
            if (name := f"{session_id}/chat_history.jsonl") not in names:
                continue  # The subagent failed before its first request.
            entries = msgspec.json.Decoder().decode_lines(archive.read(name))
            sessions.append(RecordedSession(session_id, prompt, _parse_replies(entries, prompt)))
            if prompt is None:  # A session that was moved has had more than one workspace.
                for text in (join_text(e["content"]) for e in entries if e["type"] == "user"):
                    if text.startswith("<user_info>"):
                        workspaces.update(WORKSPACE_PATH.findall(text)[:1])
    return Recording(sessions, workspaces - {"/"}, summary.get("grok_home"))


def _parse_replies(entries: list[dict[str, Any]], prompt: str | None) -> list[RecordedReply]:
    results = {e["tool_call_id"]: e["content"] for e in entries if e["type"] == "tool_result"}
    replies: list[RecordedReply] = []
    thought, hosted_calls, is_synthetic = "", [], False
    for entry in entries:
        match entry:
            case {"type": "user", "prompt_index": _}:
                is_synthetic = "synthetic_reason" in entry
                if join_text(entry["content"]) == prompt:
                    replies.clear()  # A resumed subagent inherits the earlier replies.
            case {"type": "reasoning"}:
                thought += join_text(entry.get("summary"))
            case {"type": "backend_tool_call", "kind": {"tool_type": "web_search"} as search}:
                hosted_calls.append(Call.web_search(search.get("action", {}).get("query", "")))
            case {"type": "backend_tool_call", "kind": {"tool_type": "x_search"} as search}:
                query = _decode_arguments(search.get("input", "")).get("query", "")
                hosted_calls.append(Call.x_search(query))
            case {"type": "assistant"}:
                tool_calls = entry.get("tool_calls") or []
                calls = [Call(c["name"], _decode_arguments(c["arguments"])) for c in tool_calls]
                reply = RecordedReply(
                    text=join_text(entry.get("content")),
                    thought=thought,
                    calls=hosted_calls + calls,
                    results=[join_text(results.get(call["id"])) for call in tool_calls],
                    is_synthetic=is_synthetic,
                )
                replies.append(reply)
                thought, hosted_calls = "", []
    return replies


def _decode_arguments(arguments: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except msgspec.DecodeError:
        return {}  # The model sent invalid JSON, and the CLI did not run the tool.
