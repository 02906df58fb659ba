"""The activity that a worker runs."""

import asyncio
import contextlib
import math
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from temporalio import activity
from temporalio.exceptions import ApplicationError

from grokstream import (
    ApplyError,
    Changes,
    Event,
    Grok,
    GrokError,
    RunResult,
    SessionError,
    Snapshot,
    ToolCall,
)

from ._payloads import MAX_PAYLOAD_SIZE, GrokRequest, GrokResponse
from ._retries import READ_ONLY_TOOLS, Attempt, is_retryable, list_side_effects
from ._storage import StrPath, create_name, get_path, read_json, write_json
from ._workflow import ACTIVITY_NAME

_MAX_MESSAGE_LENGTH = 100_000
_MAX_PARTIAL_RESPONSE_SIZE = MAX_PAYLOAD_SIZE - 4 * _MAX_MESSAGE_LENGTH
_MAX_INLINE_PATCH_SIZE = 500_000  # It must also fit in the next request, beside the prompt.


def grok_activity(
    grok: Grok, *, root: StrPath | None = None, storage: StrPath | None = None
) -> Callable[[GrokRequest], Awaitable[GrokResponse]]:
    """Return the activity, for a worker's `activities`.

    Args:
        grok: The settings of every run. They do not enter the workflow's history.
        root: The directory under which a request may name its `workspace`. Without it, none may.
        storage: A directory that all workers share, for snapshots, large patches and large results.
    """
    if not isinstance(grok, Grok):
        raise TypeError(f"`grok` must be a Grok, not {type(grok).__name__}")
    directories = _resolve_directory("root", root), _resolve_directory("storage", storage)

    @activity.defn(name=ACTIVITY_NAME)
    async def run_grok(request: GrokRequest) -> GrokResponse:
        attempt = Attempt()
        heartbeat_task = asyncio.create_task(attempt.send_heartbeats())
        try:
            return await _Handler(request, attempt, grok, *directories).handle_request()
        except BaseException as error:
            allow_retry = isinstance(error, ApplicationError) and not error.non_retryable
            attempt.send_heartbeat(allow_retry=allow_retry)
            raise
        finally:
            heartbeat_task.cancel()

    return run_grok


def _resolve_directory(name: str, path: StrPath | None) -> Path | None:
    if path is not None and not os.path.isdir(path):
        raise ValueError(f"`{name}` is not a directory: {path}")
    return None if path is None else Path(path).resolve()


def _create_error(kind: str, message: str, *details: Any, retry: bool = False) -> ApplicationError:
    if (excess_length := len(message) - _MAX_MESSAGE_LENGTH) > 0:
        message = f"{message[:_MAX_MESSAGE_LENGTH]} [and {excess_length} more characters]"
    return ApplicationError(message, *details, type=kind, non_retryable=not retry)


@dataclass(frozen=True)
class _Handler:
    """Handles one attempt of one request."""

    request: GrokRequest
    attempt: Attempt
    grok: Grok
    root: Path | None
    storage: Path | None

    async def handle_request(self) -> GrokResponse:
        request, tool_names = self.request, set[str]()

        def record_tool_call(event: Event) -> None:
            if type(event) is ToolCall:
                tool_names.add(event.name)

        try:
            grok = self._build_grok()
            side_effects = [] if request.idempotent else list_side_effects(grok)
            if side_effects and self.attempt.follows_interruption:
                raise _create_error(
                    "interrupted",
                    "An earlier attempt was interrupted, and may have had side effects through "
                    f"{', '.join(side_effects)}. If a retry is safe, set `idempotent=True`.",
                )
            options = await self._load_session() | await self._load_initial_changes()
            if side_effects:  # Only then does a retry depend on the tools that were called.
                options |= {"activity": True, "merge_text": True, "on_event": record_tool_call}
            result = await grok.run(request.prompt, check=False, schema=request.schema, **options)
        except (TypeError, ValueError) as error:
            raise _create_error("config", str(error)) from None
        except SessionError as error:
            raise _create_error("session", str(error)) from None
        except ApplyError as error:
            raise _create_error("conflict", str(error)) from None
        except GrokError:  # The cause is specific to this worker, and another one may succeed.
            activity.logger.exception("The run could not start")
            message = "The worker could not start the run. Its log has the cause."
            raise _create_error("other", message, retry=tool_names <= READ_ONLY_TOOLS) from None
        self.attempt.usage = result.partial_usage
        if result.error:
            has_only_read = tool_names <= READ_ONLY_TOOLS and result.verification is None
            retry = is_retryable(result.error, not side_effects, has_only_read)
            message = result.error.message
            if result.error.kind == "budget" and request.max_cost_usd:
                message += f" {self._describe_cost_limit()}"
            details = await self._build_details(result)
            raise _create_error(result.error.kind, message, *details, retry=retry)
        try:
            snapshot = await self._save_session(grok, result) if request.capture else None
            return await self._build_response(result, MAX_PAYLOAD_SIZE, snapshot)
        except OverflowError as error:
            kind, message = "overflow", f"The run succeeded, but {error}"
        except (OSError, SessionError) as error:
            kind, message = "storage", f"The run succeeded, but its output was not stored: {error}"
        raise _create_error(kind, message, *await self._build_details(result))

    def _build_grok(self) -> Grok:
        settings: dict[str, Any] = {"cwd": self._resolve_workspace()}
        if self.request.worktree:
            settings["worktree"] = True
        if (max_cost_usd := self.request.max_cost_usd) is not None:
            if not 0 < max_cost_usd < math.inf:
                raise ValueError(f"`max_cost_usd` must be positive and finite, not {max_cost_usd}")
            if self.grok.budget:
                raise ValueError("`max_cost_usd` cannot be combined with the worker's `budget`")
            if (budget := self.attempt.create_budget(max_cost_usd)) is None:
                raise _create_error("budget", self._describe_cost_limit())
            settings["budget"] = budget
        return self.grok.replace(**settings)

    def _describe_cost_limit(self) -> str:
        usage = self.attempt.get_cumulative_usage()
        cost = "unknown" if usage is None or usage.cost_usd is None else f"${usage.cost_usd:g}"
        limit = self.request.max_cost_usd
        return f"`max_cost_usd` is ${limit:g}, and the cost of all attempts is {cost}."

    def _resolve_workspace(self) -> StrPath | None:
        if (name := self.request.workspace) is None:
            return self.grok.cwd or self.root
        if self.root is None:
            raise ValueError("The request has a `workspace`, but the worker has no `root`")
        path = Path(os.path.realpath(self.root / name))
        if os.path.isabs(name) or not path.is_relative_to(self.root) or not os.path.isdir(path):
            raise ValueError(f"`workspace` {name!r} is not a directory under the worker's `root`")
        return path

    def _get_storage(self, field: str) -> Path:
        if self.storage is None:
            raise ValueError(f"The request's `{field}` needs a worker with `storage`")
        return self.storage

    async def _load_session(self) -> dict[str, Any]:
        request = self.request
        if request.capture:
            self._get_storage("capture")  # Fail before the run has a cost.
        if request.resume is not None and request.fork is not None:
            raise ValueError("Give `resume` or `fork`, not both")
        field, name = (
            ("fork", request.fork) if request.resume is None else ("resume", request.resume)
        )
        if name is None:
            return {}
        snapshot = await Snapshot.load(get_path(self._get_storage(field), name))
        # A failed attempt has left its turn in the session, so later attempts fork the snapshot.
        return {field if self.attempt.number == 1 else "fork": snapshot}

    async def _save_session(self, grok: Grok, result: RunResult) -> str:
        snapshot, name = await grok.capture(result.session_id), create_name("groksession")
        await snapshot.save(get_path(self._get_storage("capture"), name))
        return name

    async def _load_initial_changes(self) -> dict[str, Any]:
        try:
            if isinstance(data := self.request.initial_changes, str):
                data = await read_json(self._get_storage("initial_changes"), data)
            return {"initial_changes": msgspec.convert(data, Changes | None)}
        except (OSError, msgspec.DecodeError) as error:
            raise _create_error("storage", f"`initial_changes` cannot be read: {error}") from None

    async def _build_details(self, result: RunResult) -> list[Any]:
        """Return a failure's summary, then its partial response if that can be delivered."""
        details: list[Any] = [
            {"session_id": result.session_id, "usage": msgspec.to_builtins(result.usage)}
        ]
        with contextlib.suppress(OSError, OverflowError):
            details.append(await self._build_response(result, _MAX_PARTIAL_RESPONSE_SIZE))
        return details

    async def _build_response(
        self, result: RunResult, max_size: int, snapshot: str | None = None
    ) -> GrokResponse:
        """Raise `OverflowError` if the response exceeds `max_size` and there is no `storage`."""
        changes, stored_changes = result.changes, None
        if self.storage and changes and len(changes.patch) > _MAX_INLINE_PATCH_SIZE:
            changes, stored_changes = None, await write_json(self.storage, changes)
        content = {name: getattr(result, name) for name in ("answer", "text_verified", "value")}
        if result.text != result.answer:
            content["text"] = result.text
        response = GrokResponse(
            result.session_id,
            msgspec.to_builtins(result.usage),
            content,
            snapshot,
            changes_data=msgspec.to_builtins(changes),
            stored_changes=stored_changes,
            verification_data=msgspec.to_builtins(result.verification),
            cumulative_usage_data=msgspec.to_builtins(self.attempt.get_cumulative_usage()),
        )
        size = activity.payload_converter().to_payloads([response])[0].ByteSize()
        if size <= max_size:
            return response
        if self.storage is None:
            raise OverflowError(
                f"its result of {size / 1e6:.1f} MB exceeds Temporal's payload limit of 2 MB. "
                "Give the worker `storage`."
            )
        return replace(response, content=None, stored=await write_json(self.storage, content))
