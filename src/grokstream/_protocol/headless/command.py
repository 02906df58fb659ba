"""The arguments of a headless run."""

from ..._types.settings import Settings
from ..schema import Schema
from ..tools import build_permission_flags

# Linux takes 128 KiB in one argument.
_MAX_ARGUMENT = 120 * 1024


def build_arguments(
    settings: Settings,
    model_id: str | None,
    session_id: str,
    is_resumed: bool,
    schema: Schema | None,
) -> list[str]:
    """All flags but those that name a file. Values go as `--flag=value`, so none can be a flag."""
    values = {
        "--model": ("model", model_id),
        "--effort": ("effort", settings.effort),
        "--max-turns": ("max_turns", settings.max_turns),
        "--sandbox": ("sandbox", settings.sandbox),
        "--json-schema": ("schema", schema and schema.text),
    }
    for name, value in values.values():
        if len(str(value).encode()) > _MAX_ARGUMENT:
            raise ValueError(
                f"`{name}` is over {_MAX_ARGUMENT >> 10} KiB, which is all that the CLI can be "
                "given. Move the bulk of it into the prompt."
            )
    return [
        "--output-format=streaming-json",
        "--verbatim",  # or a long prompt is cut
        f"--resume={session_id}" if is_resumed else f"--session-id={session_id}",
        *build_permission_flags(settings),
        *(f"{flag}={value}" for flag, (_, value) in values.items() if value is not None),
    ]
