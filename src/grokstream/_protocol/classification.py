"""Classifies the errors that the CLI reports, and reduces each to a plain-text message."""

import re
from typing import Any
lazy import html
lazy import json

from .._types.events import Error, ErrorKind

_LOGIN_HINT = "To sign in, run `grok login`, or set XAI_API_KEY to a valid key."
_NO_MESSAGE = "The CLI reported an error with no message."

# The first match wins. As in the CLI, a context overflow counts under any HTTP status, and an
# exhausted quota takes precedence over the HTTP 429 that can carry it: a retry fixes neither.
_KIND_PATTERNS: list[tuple[ErrorKind, str]] = [
    ("auth", r"^(Not signed in|Unauthorized \(401\)|Authentication required)|\(status 401\b"),
    ("quota", r"\(status 402\b"),
    ("config", r"\(status 426\b"),
    (
        "context_length",
        r"maximum (prompt|context) length|prompt is too long|too long for this model"
        r"|context_length_exceeded|exceed_context_size_error|exceeds the available context size"
        r"|current message.{0,200}exceeds budget",
    ),
    ("server", r"\(status (5\d\d|408)\b"),
    (
        "quota",
        r"out of credits|spending.limit|usage balance exhausted|usage limit reached"
        r"|free-usage-exhausted|free Grok Build usage limit|insufficient_quota",
    ),
    ("max_tokens", r"^response truncated by max_tokens"),
    ("rate_limit", r"\(status 429\b|rate.?limit|usage limit|too many requests"),
    # The hosted API rejects a key with HTTP 400 or 403, not 401.
    ("auth", r"(incorrect|invalid).api.key|API key is (currently )?(blocked|disabled|expired)"),
    (
        "server",
        r"^(reqwest error stream|request error|empty response from model|inference idle timeout"
        r"|No response from model|Model is temporarily overloaded|stream error \(server_error"
        r"|(server|overloaded|service_unavailable)_error)",
    ),
    (
        "config",
        r"^(Couldn't set model|--effort/|--(allow|deny) \"|unexpected argument|invalid value"
        r"|Failed to (load config|set working directory))|Requirements unsatisfied|\bbwrap\b"
        r"|sandbox (profile|could not)",
    ),
]

# The CLI's internal wording, and terminal escape sequences.
_REPLACEMENTS = [
    (r"reqwest error stream: (Transport error: )?", "The connection to the model failed: "),
    (r" <unknown status code>", ""),
    (r"\x1b\[[0-?]*[ -/]*[@-~]", ""),
]
_MESSAGE_KEYS = ("message", "error", "detail", "msg")
# Each proxy between the CLI and the model can wrap an error body in its own.
_MAX_NESTING_DEPTH = 4


def classify_report(report: str) -> Error:
    """Return the `Error` for the message of an `error` line, or for stderr."""
    prefix, separator, payload = report.strip().partition("Internal error: ")
    if separator and payload.startswith(("{", '"')) and (decoded := _decode_leading_json(payload)):
        return classify_payload(decoded[0], prefix, decoded[1])
    return _classify_message(report)


def classify_payload(data: Any, prefix: str = "", suffix: str = "") -> Error:
    """Return the `Error` for the `data` of a JSON-RPC error, between `prefix` and `suffix`."""
    fields = data if isinstance(data, dict) else {}
    message = prefix + (_extract_message(data) or _NO_MESSAGE)
    status = fields.get("http_status")
    if status and f"(status {status}" not in message:
        suffix = f" (status {status}){suffix}"
    error = _classify_message(message, suffix)
    if fields.get("error_kind") == "max_tokens_truncation":
        return Error(error.message, "max_tokens")
    return error


def _classify_message(message: str, suffix: str = "") -> Error:
    # The patterns also match error codes, which the plain text can lack.
    text = re.sub(r"^[Ee]rror: ", "", message.strip()) + suffix
    kinds = (kind for kind, pattern in _KIND_PATTERNS if re.search(pattern, text, re.IGNORECASE))
    kind: ErrorKind = next(kinds, "other")
    message = _convert_to_plain_text(message) + suffix
    if kind == "auth" and "grok login" not in message:
        message = f"{message}\n{_LOGIN_HINT}"
    return Error(message or _NO_MESSAGE, kind)


def _convert_to_plain_text(message: str) -> str:
    """Replace an embedded JSON error body with its message, and an HTML page with its title."""
    for _ in range(_MAX_NESTING_DEPTH):
        start = message.find("{")
        decoded = _decode_leading_json(message[start:]) if start >= 0 else None
        if not decoded or not (inner_message := _extract_message(decoded[0])):
            break
        message = message[:start] + inner_message + decoded[1]
    if page := re.search(r"<!doctype html|<html\b", message, re.IGNORECASE):
        title = re.search(r"<title>([^<]+)", message, re.IGNORECASE)
        summary = " ".join(html.unescape(title[1]).split()) if title else "an HTML error page"
        message = message[: page.start()] + summary
    for pattern, replacement in _REPLACEMENTS:
        message = re.sub(pattern, replacement, message)
    return message.strip()


def _decode_leading_json(text: str) -> tuple[Any, str] | None:
    """Return the JSON value at the start of `text` and the text after it, or `None`."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except ValueError, RecursionError:
        return None
    return value, text[end:]


def _extract_message(value: Any) -> str:
    """Return the message in a JSON error body, or an empty string if it has none."""
    for _ in range(_MAX_NESTING_DEPTH):
        if isinstance(value, dict):
            value = next((value[key] for key in _MESSAGE_KEYS if value.get(key)), None)
        elif isinstance(value, list) and value:
            value = value[0]
    # JSON can encode a lone surrogate, which cannot be printed.
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""
