"""Folds records into events and a result. The success of every kind of run is decided here."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from .._types.events import Error, Event, SessionId, TextReset, ToolCall
from .._types.result import RunResult
from .._types.usage import Usage, add_known_usage
from . import failures
from .framing import NULL, decode_field
from .records import (
    MaxTurnsReached,
    Outcome,
    Record,
    ResponseDiscarded,
    ResponseEnd,
    SubagentResponseEnd,
    TextDeltas,
    ThoughtDeltas,
    TurnEnd,
    TurnTranscript,
    UncountedUsage,
)
from .schema import Schema
from .tool_records import PlanRecord, ToolCallRecord, ToolUpdateRecord
from .usage import parse_usage


class Reducer:
    """The state of one turn. `feed` is its only input, and the `Outcome` record sets `result`.

    Args:
        activity: Whether to create the activity events.
        redact: Removes credentials from the error and stderr.
    """

    def __init__(
        self,
        *,
        activity: bool = False,
        schema: Schema | None = None,
        redact: Callable[[str], str] = str,
    ) -> None:
        self.result: RunResult | None = None
        self._activity = activity
        self._schema = schema
        self._redact = redact
        self._text_parts: list[str] = []
        self._answer_index = 0  # The index in `_text_parts` at which the last message starts.
        self._response_index = 0  # As `_answer_index`, but a hosted search continues a response.
        self._search_index: int | None = None  # The index that follows the last hosted search.
        self._is_message_complete = False
        self._pending_searches: dict[str, ToolCall] = {}  # Their results will give their queries.
        self._client_search_ids: set[str] = set()  # Each makes an uncounted model request.
        self._transcript = TurnTranscript()
        self._end: TurnEnd | None = None
        self._reported_error: Error | None = None
        self._cancel_cause: Error | None = None
        self._total_usage: Usage | None = None
        self._response_usages: list[msgspec.Raw] = []
        self._is_usage_complete = True

    def feed(self, records: Iterable[Record]) -> list[Event]:
        """Fold `records`, and return their events."""
        events: list[Event] = []
        for record in records:
            if type(record) is TextDeltas:
                if self._is_message_complete:
                    self._start_message()
                if self._pending_searches:
                    events += self._flush_searches()
                self._text_parts.append("".join([delta.text for delta in record.events]))
                events += record.events
            elif type(record) is ToolCallRecord:
                self._fold_tool_call(record, events)
            elif type(record) is ToolUpdateRecord:
                self._fold_tool_update(record, events)
            else:
                events += self._fold(record)
        return events

    def _fold_tool_call(self, record: ToolCallRecord, events: list[Event]) -> None:
        is_hosted = record.get_hosted_name() is not None
        if record.subagent_id is None:
            if not is_hosted or self._is_message_complete:
                self._start_message()
            if is_hosted:
                self._answer_index = self._search_index = len(self._text_parts)
        if record.tool_name == "web_search":
            self._client_search_ids.add(str(record.tool_call_id))
        if self._activity and (call := record.create_event()):
            if is_hosted:
                self._pending_searches[call.id] = call
            else:
                events.append(call)

    def _fold_tool_update(self, record: ToolUpdateRecord, events: list[Event]) -> None:
        if record.status == "failed":
            self._client_search_ids.discard(str(record.tool_call_id))
            if record.is_approval_failure():
                self._cancel_cause = failures.APPROVAL_REQUIRED
        if self._activity and (result := record.create_event()):
            if call := self._pending_searches.pop(result.id, None):
                events.append(replace(call, input=record.get_hosted_input()))
            events.append(result)

    def _flush_searches(self) -> list[Event]:
        """Return the calls of the hosted searches that have no result, without their queries."""
        calls, self._pending_searches = self._pending_searches, {}
        return list(calls.values())

    def _fold(self, record: Any) -> Iterable[Event]:
        match record:
            case PlanRecord():
                return filter(None, [record.create_event()]) if self._activity else ()
            case ThoughtDeltas(deltas):
                return deltas if self._activity else ()
            case ResponseEnd(usage) | SubagentResponseEnd(usage):
                self._is_message_complete |= type(record) is ResponseEnd
                self._is_usage_complete &= usage != NULL
                self._response_usages.append(usage.copy())  # A `Raw` references its whole read.
            case ResponseDiscarded():
                if not self._is_message_complete and self._response_index < len(self._text_parts):
                    del self._text_parts[self._response_index :]
                    self._answer_index, self._search_index = self._response_index, None
                    return [TextReset("".join(self._text_parts))]
            case UncountedUsage():
                self._is_usage_complete = False
            case MaxTurnsReached():
                self._cancel_cause = failures.MAX_TURNS
            case TurnTranscript():
                self._transcript = record
                self._is_usage_complete &= not record.has_uncounted_usage
            case TurnEnd():
                return self._end_turn(record)
            case Outcome():
                self.result = self.preview_result(record)
                return [*self._flush_searches(), *filter(None, [self.result.error])]
            case TextReset(text):
                self._reset_text(text)
                return [record]
            case _:
                if type(record) is ToolCall:
                    self._start_message()
                return [record] if self._activity else ()
        return ()

    def _start_message(self) -> None:
        self._answer_index = self._response_index = len(self._text_parts)
        self._is_message_complete = False

    def _reset_text(self, text: str) -> None:
        """The last message still starts after an unchanged prefix, or is an unchanged suffix."""
        prefix = "".join(self._text_parts[: self._answer_index])
        if not text.startswith(prefix):
            message = "".join(self._text_parts[self._answer_index :])
            prefix = text.removesuffix(message) if text.endswith(message) else ""
        self._text_parts, self._search_index = [prefix, text[len(prefix) :]], None
        self._answer_index = self._response_index = 1

    def _end_turn(self, end: TurnEnd) -> list[Event]:
        events = self._flush_searches()
        self._total_usage = end.usage
        self._is_usage_complete &= end.is_usage_complete and not self._client_search_ids
        if self._search_index is not None:
            end = self._exclude_narration(end, "".join(self._text_parts[self._search_index :]))
        if end.is_error_report:
            self._reported_error = self._reported_error or end.error
        elif not (self._end and self._end.error):
            self._end = end
        if self._reported_error or (end.error and end.error.kind == "cancelled"):
            # The transcript lacks the response that was interrupted.
            self._transcript = replace(self._transcript, text=None, answer=None)
        text = self._transcript.text
        if text is not None and text != "".join(self._text_parts):
            events += self._fold(TextReset(text))
        if end.session_id:
            events.append(SessionId(end.session_id))
        if end.usage and self._is_usage_complete:
            events.append(end.usage)
        return events

    def _exclude_narration(self, end: TurnEnd, answer: str) -> TurnEnd:
        """Make `answer`, which follows a hosted search, the answer if it ends the last message.

        The CLI joins the text around a hosted search into one message, with newlines. It stores
        that message in the transcript, and validates it against the schema.
        """
        text, transcript = "".join(self._text_parts), self._transcript
        if transcript.text and _remove_newlines(transcript.text) == _remove_newlines(text):
            self._transcript = replace(transcript, text=text)
        if transcript.answer is not None:
            if not _remove_newlines(transcript.answer).endswith(_remove_newlines(answer)):
                return end
            self._transcript = replace(self._transcript, answer=answer)
        if self._schema and end.error and end.error.kind == "schema":
            return replace(end, error=None, value=msgspec.Raw(answer))
        return end

    def preview_result(self, outcome: Outcome) -> RunResult:
        """Return the result that the turn has if it ends now. This changes nothing."""
        end = self._end or TurnEnd()
        transcript = self._transcript if self._end else TurnTranscript()
        text = "".join(self._text_parts)
        answer = transcript.answer
        if answer is None:
            answer = "".join(self._text_parts[self._answer_index :]) if self._answer_index else text
        error, value = self._find_error(outcome), None
        if error is None:
            try:
                value = self._load_value(end.value)
            except ValueError as mismatch:
                error = failures.create_schema_error(mismatch)
            except Exception as fault:  # A validator of the user's type is faulty.
                error = failures.create_schema_error(f"its validation raised {fault!r}")
        output = text or self._redact(outcome.stdout_tail)
        return RunResult(
            ok=error is None,
            text=text,
            answer=answer,
            text_verified=transcript.text is not None,
            value=value,
            session_id=end.session_id or outcome.session_id,
            usage=self._total_usage if self._is_usage_complete else None,
            stop_reason=end.stop_reason,
            error=error and Error(self._redact(error.message), error.kind),
            exit_code=outcome.exit_code,
            stderr=self._redact(outcome.stderr),
            output=self._redact(self._reported_error.message) if self._reported_error else output,
            partial_usage=self._calculate_partial_usage(),
        )

    def _calculate_partial_usage(self) -> Usage | None:
        """Return the greater of the CLI's total and the sum of the responses that were seen."""
        if self._total_usage and self._is_usage_complete:
            return self._total_usage
        response_sum = add_known_usage(map(parse_usage, map(decode_field, self._response_usages)))
        bounds = filter(None, (self._total_usage, response_sum))
        return max(bounds, key=lambda usage: usage.total_tokens, default=None)

    def _find_error(self, outcome: Outcome) -> Error | None:
        if error := self._reported_error:
            is_rate_limited = self._transcript.is_rate_limited and error.kind != "quota"
            return Error(error.message, "rate_limit") if is_rate_limited else error
        if outcome.error:
            return outcome.error
        if self._transcript.has_repeated_calls:
            return failures.REPEATED_CALLS
        if self._end and (error := self._end.error):
            return (self._cancel_cause if error.kind == "cancelled" else None) or error
        if self._cancel_cause is failures.MAX_TURNS:
            return failures.MAX_TURNS
        if outcome.exit_code:
            return failures.create_exit_error(
                outcome.exit_code, outcome.stderr, outcome.stdout_tail
            )
        return None if self._end else failures.create_missing_end_error(outcome.stdout_tail)

    def _load_value(self, raw: msgspec.Raw | None) -> Any:
        if self._schema is None:
            return None if raw is None else decode_field(raw)
        if raw is None:
            raise ValueError("the CLI returned no structured output")
        return self._schema.load(bytes(raw))


def _remove_newlines(text: str) -> str:
    return text.replace("\n", "")


def create_failed_result(outcome: Outcome, redact: Callable[[str], str] = str) -> RunResult:
    """Return the result of a run that failed before it had a turn."""
    return Reducer(redact=redact).preview_result(outcome)
