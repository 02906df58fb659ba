"""The request and the response. Their fields are plain JSON data, for any payload converter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeForm

import msgspec
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from grokstream import Changes, Usage, Verification

from ._storage import StrPath, read_json

MAX_PAYLOAD_SIZE = 2_000_000  # Temporal's limit is 2 MiB, and a codec adds overhead.

# `GrokRequest` accepts the first types, and converts them to the second for the payload.
if TYPE_CHECKING:
    type SchemaField = Mapping[str, Any] | TypeForm[Any]
    type ChangesField = Changes | GrokResponse | dict[str, Any] | str
else:
    SchemaField = dict[str, Any]
    ChangesField = dict[str, Any] | str


@dataclass(frozen=True)
class GrokRequest:
    """The input of one run. Every other setting belongs to the worker.

    Attributes:
        prompt: What to ask.
        workspace: A directory under the worker's `root`, relative to it.
        schema: A JSON Schema for `GrokResponse.value`, or a type from which to generate one: a
            pydantic model, or any type that msgspec supports.
        capture: Whether to store the session, so that any worker can continue it.
        resume: The `snapshot` of an earlier response, to continue.
        fork: The `snapshot` of an earlier response, to branch from.
        idempotent: Whether a retry is safe after an attempt that may have had side effects.
        worktree: Whether to run in a private copy of the workspace, and return its `changes`.
            `False` does not override the worker's `worktree=True`.
        initial_changes: What to apply to the worktree first: `Changes`, or an earlier response.
            A response also works if its changes are in `storage`.
        max_cost_usd: The cost limit in dollars, for all attempts together.
    """

    prompt: str
    workspace: str | None = None
    schema: SchemaField | None = None
    capture: bool = False
    resume: str | None = None
    fork: str | None = None
    idempotent: bool = False
    worktree: bool = False
    initial_changes: ChangesField | None = None
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            schema=_convert_schema(self.schema),
            initial_changes=_convert_changes(self.initial_changes),
        )


@dataclass(frozen=True)
class GrokResponse:
    """The output of a run. A failed run is an `ApplicationError`: see `from_error`.

    Attributes:
        session_id: The run's session.
        snapshot: The name of the stored session, if the request set `capture`.
        stored: The name of the stored content, if it was too large for a payload. In that case
            `answer`, `text` and `value` raise until you call `load`.
        stored_changes: The name of the stored changes, if they were too large for a payload. In
            that case `changes` raises until you call `load`.
    """

    session_id: str | None
    usage_data: dict[str, Any] | None
    content: dict[str, Any] | None = None
    snapshot: str | None = None
    stored: str | None = None
    changes_data: dict[str, Any] | None = None
    stored_changes: str | None = None
    verification_data: dict[str, Any] | None = None
    cumulative_usage_data: dict[str, Any] | None = None

    @classmethod
    def from_error(cls, error: BaseException | None) -> Self | None:
        """Return the partial response of a failed run, or `None` if `error` has none.

        `error` is the `ApplicationError`, or an exception that it caused, such as `ActivityError`.
        """
        while error is not None:
            match error:
                case ApplicationError(details=[{"session_id": _, "usage": _}, fields]):
                    return msgspec.convert(fields, cls)
            error = error.__cause__
        return None

    @property
    def usage(self) -> Usage | None:
        """As on `RunResult`, for the last attempt."""
        return _convert_optional(self.usage_data, Usage)

    @property
    def cumulative_usage(self) -> Usage | None:
        """The known lower bound of the usage of all attempts, or `None` if no count is known."""
        return _convert_optional(self.cumulative_usage_data or self.usage_data, Usage)

    @property
    def answer(self) -> str:
        """As on `RunResult`."""
        return str(self._get_content()["answer"])

    @property
    def text(self) -> str:
        """As on `RunResult`."""
        return str(self._get_content().get("text", self.answer))

    @property
    def text_verified(self) -> bool:
        """As on `RunResult`."""
        return bool(self._get_content()["text_verified"])

    @property
    def value(self) -> Any:
        """As on `RunResult`, as plain data."""
        return self._get_content()["value"]

    @property
    def changes(self) -> Changes | None:
        """As on `RunResult`."""
        if self.stored_changes and self.changes_data is None:
            advice = " In a workflow, pass the response itself as `initial_changes`."
            raise _create_not_loaded_error("patch", self.stored_changes, advice)
        return _convert_optional(self.changes_data, Changes)

    @property
    def verification(self) -> Verification | None:
        """As on `RunResult`."""
        return _convert_optional(self.verification_data, Verification)

    async def load(self, storage: StrPath) -> Self:
        """Return this response with its stored parts. Call it in a client or an activity."""
        content, changes_data = self.content, self.changes_data
        if self.stored and content is None:
            content = await read_json(storage, self.stored)
        if self.stored_changes and changes_data is None:
            changes_data = await read_json(storage, self.stored_changes)
        return replace(self, content=content, changes_data=changes_data)

    def _get_content(self) -> dict[str, Any]:
        if self.content is None:
            raise _create_not_loaded_error("result", self.stored)
        return self.content


def _create_not_loaded_error(subject: str, name: str | None, advice: str = "") -> ApplicationError:
    """With any other exception, Temporal would retry the workflow task indefinitely."""
    return ApplicationError(
        f"The {subject} was too large for a payload, and is stored as {name}. "
        f"Use `await response.load(storage)` in a client or an activity.{advice}",
        type="overflow",
        non_retryable=True,
    )


def _convert_optional[T](data: dict[str, Any] | None, target_type: type[T]) -> T | None:
    return None if data is None else msgspec.convert(data, target_type)


def _convert_changes(changes: object) -> object:
    """Return the JSON data of `changes`, or the name of their file in `storage`."""
    match changes:
        case GrokResponse():
            return changes.stored_changes or changes.changes_data
        case Changes():
            return msgspec.to_builtins(changes)
        case dict() | str() | None:
            return changes
    name = type(changes).__name__
    raise TypeError(f"`initial_changes` must be a Changes or a GrokResponse, not {name}")


def _convert_schema(schema: Any) -> dict[str, Any] | None:
    if schema is None or isinstance(schema, Mapping):
        return None if schema is None else dict(schema)
    generate = getattr(schema, "model_json_schema", partial(msgspec.json.schema, schema))
    try:
        with workflow.unsafe.imports_passed_through():  # Both libraries import on demand.
            root: dict[str, Any] = generate()
    except TypeError as error:
        raise TypeError(f"`schema` must be a JSON Schema dict or a type: {error}") from None
    if reference := root.pop("$ref", None):  # Model APIs require the object itself at the root.
        root |= root["$defs"][reference.rpartition("/")[2]]
    return root
