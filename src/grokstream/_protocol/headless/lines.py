"""The lines of `--output-format streaming-json` that are not records as they stand."""

import msgspec
from msgspec import Raw

from .. import failures
from ..classification import classify_report
from ..framing import NULL, decode_field
from ..records import TurnEnd
from ..usage import parse_usage


class _LastLine(msgspec.Struct, gc=False, rename="camel"):
    usage: Raw = NULL
    model_usage: Raw = NULL
    is_usage_incomplete: Raw = msgspec.field(default=NULL, name="usage_is_incomplete")
    is_cost_partial: Raw = msgspec.field(default=NULL, name="cost_is_partial")
    cost_ticks: Raw = msgspec.field(default=NULL, name="total_cost_usd_ticks")
    cost_usd: Raw = msgspec.field(default=NULL, name="total_cost_usd")

    def create_record(self) -> TurnEnd:
        is_cost_partial = decode_field(self.is_cost_partial)
        cost = (NULL, NULL) if is_cost_partial else (self.cost_ticks, self.cost_usd)
        return TurnEnd(
            usage=parse_usage(*map(decode_field, (self.usage, *cost, self.model_usage))),
            is_usage_complete=not decode_field(self.is_usage_incomplete),
        )


class EndLine(_LastLine, tag="end"):
    session_id: Raw = NULL
    stop_reason: Raw = NULL
    structured_output: Raw = Raw()
    structured_output_error: Raw = NULL

    def create_record(self) -> TurnEnd:
        stop_reason = _decode_text(self.stop_reason)
        return msgspec.structs.replace(
            super().create_record(),
            session_id=decode_field(self.session_id, str) or None,
            error=failures.find_stop_error(stop_reason, _decode_text(self.structured_output_error)),
            stop_reason=stop_reason,
            value=self.structured_output or None,
        )


class ErrorLine(_LastLine, tag="error"):
    message: Raw = NULL

    def create_record(self) -> TurnEnd:
        error = classify_report(_decode_text(self.message) or "")
        return msgspec.structs.replace(super().create_record(), error=error, is_error_report=True)


class AvailableToolsLine(msgspec.Struct, gc=False, tag="available_commands"):
    """The tools that the model is offered."""

    tools: Raw = NULL


class SkippedThoughtLine(msgspec.Struct, gc=False, tag="thought"):
    pass


def _decode_text(field: Raw) -> str | None:
    """Decode a string field. A malformed one counts as present, so it cannot pass as success."""
    text: str | None = decode_field(field, str)
    return text if text is not None or field == NULL else bytes(field).decode(errors="replace")
