"""Translates the session updates of one prompt into records."""

import codecs

import msgspec

from ..._types.events import (
    Compaction,
    Retry,
    SubagentEnd,
    SubagentStart,
    Text,
    Thought,
    ToolProgress,
)
from ..framing import decode_field
from ..records import (
    Record,
    ResponseDiscarded,
    ResponseEnd,
    SubagentResponseEnd,
    TextDeltas,
    ThoughtDeltas,
    UncountedUsage,
)
from ..tool_records import PlanRecord, ToolCallRecord, ToolUpdateRecord
from .messages import Chunks, Notification, Update, is_uncounted_request


class _Progress(msgspec.Struct):
    output_delta: list[int] = []


def create_call_record(session_id: str, sender_id: str, update: Update) -> ToolCallRecord:
    """Return the record of a `tool_call` update that the session `sender_id` sent."""
    tool = update.meta.tool if update.meta else None
    return ToolCallRecord(
        update.tool_call_id,
        tool and tool.name,
        update.title,
        (tool and tool.kind) or update.kind,
        update.raw_input,
        session_id,
        None if sender_id == session_id else sender_id,
    )


def create_update_record(update: Update) -> ToolUpdateRecord:
    return ToolUpdateRecord(update.tool_call_id, update.status, update.content, update.raw_output)


class UpdateTranslator:
    """A subagent's tools and usage are translated, but its text is not.

    Attributes:
        has_response: Whether the main agent has completed a model response.
    """

    def __init__(self, session_id: str, prompt_id: str, *, activity: bool) -> None:
        self.has_response = False
        self._session_id = session_id
        self._prompt_ids = (None, prompt_id)  # A turn that the CLI starts has an id of its own.
        self._activity = activity
        self._open_stream_id: object = None  # The attempt whose response has not ended.
        self._ended_stream_id: object = None
        self._discarded_stream_id: object = None
        self._is_retrying = False
        self._output_decoders: dict[str, codecs.IncrementalDecoder] = {}

    def translate_chunks(self, chunks: Chunks) -> list[Record]:
        if chunks.session_id != self._session_id or chunks.prompt_id not in self._prompt_ids:
            return []
        records: list[Record] = []
        # A notification of a retry or of a response's end can overtake chunks that precede it.
        if chunks.stream_id not in (self._open_stream_id, self._ended_stream_id):
            if chunks.stream_id == self._discarded_stream_id:
                return []
            records += self._discard_response() if self._is_retrying else ()
            self._open_stream_id = chunks.stream_id
        if not chunks.is_thought:
            records.append(TextDeltas(list(map(Text, chunks.texts))))
        elif self._activity:
            records.append(ThoughtDeltas(list(map(Thought, chunks.texts))))
        return records

    def translate_notification(self, notification: Notification) -> list[Record]:
        update, meta = notification.update, notification.meta
        is_main_agent = notification.session_id == self._session_id
        if update is None or (is_main_agent and meta and meta.prompt_id not in self._prompt_ids):
            return []
        match update.update_type:
            case "tool_call":
                return [create_call_record(self._session_id, notification.session_id, update)]
            case "tool_call_update":
                return self._translate_tool_update(create_update_record(update))
            case "plan":
                return [PlanRecord(update.entries)]
            case "response_completed" if is_main_agent:
                self._ended_stream_id, self._open_stream_id = self._open_stream_id, None
                self.has_response, self._is_retrying = True, False
                return [ResponseEnd(update.usage)]
            case "response_completed":
                return [SubagentResponseEnd(update.usage)]
            case "retry_state" if update.type == "retrying":
                self._is_retrying |= is_main_agent
                records = self._discard_response() if is_main_agent else []
                if is_uncounted_request(update):
                    records.append(UncountedUsage())
                return [*records, Retry(update.attempt, str(update.reason))]
            case "retry_state" | "auto_compact_started" if is_uncounted_request(update):
                return [UncountedUsage()]
            case "auto_compact_completed":
                return [Compaction(update.tokens_before, update.tokens_after)]
            case "subagent_spawned":
                return [SubagentStart(str(update.child_session_id), str(update.description))]
            case "subagent_finished":
                return [SubagentEnd(str(update.child_session_id), update.status != "completed")]
        return []

    def _discard_response(self) -> list[Record]:
        if self._open_stream_id is None:
            return []
        self._discarded_stream_id, self._open_stream_id = self._open_stream_id, None
        return [ResponseDiscarded()]

    def _translate_tool_update(self, update: ToolUpdateRecord) -> list[Record]:
        call_id = str(update.tool_call_id)
        if update.status in ("completed", "failed"):
            self._output_decoders.pop(call_id, None)
            has_edits = self._activity and update.status == "completed"
            return [*update.create_file_edits(), update] if has_edits else [update]
        if not self._activity or update.status != "in_progress":
            return []
        progress = decode_field(update.raw_output, _Progress) or _Progress()
        # A delta can end inside a UTF-8 sequence.
        new_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder = self._output_decoders.setdefault(call_id, new_decoder)
        output = decoder.decode(bytes(value & 0xFF for value in progress.output_delta))
        return [ToolProgress(call_id, output)] if output else []
