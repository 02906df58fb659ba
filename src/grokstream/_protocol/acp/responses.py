"""Parses the CLI's responses: to `initialize`, to `session/prompt`, and its errors."""

from typing import Any

import msgspec
from msgspec import Raw

from ..._types.events import Error
from .. import failures
from ..classification import classify_payload
from ..framing import Json, decode_field
from ..records import MaxTurnsReached, Record, TurnEnd
from ..usage import parse_acp_usage

_AUTH_REQUIRED = -32000
_RATE_LIMITED = -32003
_MALFORMED_RESPONSE = Error("The CLI's response to the prompt is malformed.", "protocol")
_UNATTENDED_AUTH_METHODS = ("xai.api_key", "cached_token")  # Any other would open a browser.


class _Effort(msgspec.Struct):
    id: str
    value: str


class _ModelMeta(msgspec.Struct, rename="camel"):
    supports_reasoning_effort: bool = False
    reasoning_effort: str | None = None
    reasoning_efforts: list[_Effort] = []


class _Model(msgspec.Struct, rename="camel"):
    model_id: str
    name: str = ""
    meta: _ModelMeta = msgspec.field(default_factory=_ModelMeta, name="_meta")


class ModelCatalog(msgspec.Struct, rename="camel"):
    """The CLI's models, and the one that is selected."""

    current_model_id: str | None = None
    available_models: list[_Model] = []

    def resolve_model(self, name: str) -> str:
        """Return the id for an id or a display name. The CLI rejects one that is unknown."""
        ids = {model.name.lower(): model.model_id for model in self.available_models}
        return name if self._find_model(name) else ids.get(name.lower(), name)

    def resolve_effort(self, model_id: str | None, effort: str | None) -> str | None:
        """Raises `ValueError` for an effort that the model lacks, which the CLI would ignore."""
        model = self._find_model(model_id)
        meta = model.meta if model else _ModelMeta()
        if effort is None or not meta.supports_reasoning_effort:
            return effort or meta.reasoning_effort
        levels = {level.id: level.value for level in meta.reasoning_efforts}
        levels = levels or {level: level for level in ("low", "medium", "high", "xhigh")}
        if effort.lower() not in levels:
            raise ValueError(f"Unknown `effort` {effort!r}: use one of {', '.join(levels)}")
        return levels[effort.lower()]

    def _find_model(self, model_id: str | None) -> _Model | None:
        return next((model for model in self.available_models if model.model_id == model_id), None)


class AgentInfo(msgspec.Struct, rename="camel"):
    """The `_meta` of the response to `initialize`."""

    agent_version: str = ""
    default_auth_method_id: str | None = None
    model_state: ModelCatalog = msgspec.field(default_factory=ModelCatalog)

    @property
    def is_authenticated(self) -> bool:
        return self.default_auth_method_id in _UNATTENDED_AUTH_METHODS


class _PromptMeta(msgspec.Struct, rename="camel"):
    usage: Any = None
    structured_output: Raw = Raw()
    structured_output_error: Any = None
    cancellation_category: Any = None


class _PromptResponse(msgspec.Struct, rename="camel"):
    stop_reason: str
    meta: _PromptMeta = msgspec.field(default_factory=_PromptMeta, name="_meta")


def parse_prompt_response(session_id: str, result: Raw) -> list[Record]:
    """Return the records that end the turn. The last is a `TurnEnd`."""
    response: _PromptResponse | None = decode_field(result, _PromptResponse)
    if response is None:
        return [TurnEnd(error=_MALFORMED_RESPONSE, is_error_report=True)]
    meta = response.meta
    error = failures.find_stop_error(response.stop_reason, meta.structured_output_error)
    if meta.cancellation_category == failures.REPEATED_CALLS_CATEGORY:
        error = failures.REPEATED_CALLS
    end = TurnEnd(
        session_id=session_id,
        error=error,
        stop_reason=response.stop_reason,
        value=meta.structured_output or None,
        **_parse_usage_fields(meta.usage),
    )
    return [MaxTurnsReached(), end] if meta.cancellation_category == "max_turns_reached" else [end]


def parse_error(code: object, title: str, data: Any) -> TurnEnd:
    """Return the record for a JSON-RPC error, which equals that of a headless `error` line."""
    is_title_redundant = not data or title in ("Internal error", "Rate limited")
    prefix = "" if is_title_redundant else f"{title}: "
    error = classify_payload(data or title, "Not signed in: " if code == _AUTH_REQUIRED else prefix)
    if code == _RATE_LIMITED and error.kind != "quota":
        error = Error(error.message, "rate_limit")
    usage = data.get("promptUsage") if isinstance(data, dict) else None
    return TurnEnd(error=error, is_error_report=True, **_parse_usage_fields(usage))


def _parse_usage_fields(totals: Any) -> Json:
    usage = parse_acp_usage(totals)
    return {"usage": usage, "is_usage_complete": not (usage and totals.get("usageIsIncomplete"))}
