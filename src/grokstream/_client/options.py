"""The keyword options of the public calls. An unknown one is a `TypeError` that names the call."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, TypedDict, TypeForm

from .._sessions.snapshot import Snapshot
from .._types.attachment import Attachment
from .._types.changes import Changes
from .._types.events import Event
from .._types.settings import Settings

type SchemaOption[T] = TypeForm[T] | Mapping[str, Any] | None
type Attachments = Iterable[str | os.PathLike[str] | Attachment]
type OnEvent = Callable[[Event], object] | None

_SETTING_NAMES = frozenset(field.name for field in fields(Settings))
_PROCESS_SETTING_NAMES = frozenset(
    {
        *("executable", "env", "inherit_env", "inherit_config", "trust_workspace"),
        *("endpoint", "sandbox", "extra_args", "protocol"),
    }
)


class TurnOptions(TypedDict, total=False):
    """The options of every run.

    Attributes:
        activity: Whether to emit thoughts, tool calls and the other activity events.
        merge_text: Whether deltas that arrive together may be one `Text`. This adds no delay.
        attachments: Files, images and `Attachment`s. A relative path starts at the workspace.
    """

    activity: bool
    merge_text: bool
    attachments: Attachments


class RunOptions(TurnOptions, total=False):
    """The options of a run that has a session of its own.

    Attributes:
        resume: A session to continue.
        fork: A session to branch from, under a new id.
        initial_changes: Changes to apply to the worktree before the agent starts.
    """

    resume: Snapshot | None
    fork: Snapshot | None
    initial_changes: Changes | None


def check_keywords(call: str, keywords: Iterable[str], known_names: Collection[str]) -> None:
    for name in keywords:
        if name not in known_names:
            advice = ". It is a setting: use `replace`" if name in _SETTING_NAMES else ""
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}{advice}")


def check_session_settings(call: str, changes: Collection[str]) -> None:
    """Accept only the settings that can differ between the sessions of one CLI process."""
    check_keywords(call, changes, _SETTING_NAMES)
    for name in _PROCESS_SETTING_NAMES.intersection(changes):
        raise ValueError(f"{call}() cannot change `{name}`, which belongs to the CLI's process")


def replace_settings[S: Settings](call: str, settings: S, changes: Mapping[str, Any]) -> S:
    check_keywords(call, changes, _SETTING_NAMES)
    return replace(settings, **changes) if changes else settings
