"""The requests that apply a session's settings in the CLI, which would ignore an invalid one."""

import os
lazy import shutil

import msgspec

from ..._process.context import ExecutionContext
from ..._process.trust import log_skipped_paths
from ..._protocol import tools
from ..._protocol.acp import requests
from ..._protocol.acp.responses import ModelCatalog, parse_error
from ..._protocol.framing import Json, decode_field
from ..._protocol.profile import PROFILE_NAME, build_profile, build_prompt_fields
from ..._sessions.session import Session
from ..policy import find_profile_obstacle, format_refusal, list_profile_settings
from .connection import Connection
from .jsonrpc import JsonRpcError


class ConfigError(ValueError):
    """The CLI cannot apply a setting."""


class _SessionResponse(msgspec.Struct):
    models: ModelCatalog = msgspec.field(default_factory=ModelCatalog)


class _ServerSession(msgspec.Struct):
    status: str | None = None


class _Server(msgspec.Struct):
    name: str
    session: _ServerSession = msgspec.field(default_factory=_ServerSession)


async def load_session(
    connection: Connection, session: Session, hook_events: list[str], choice: Json
) -> None:
    """Create or load the session. `choice` is the result of `resolve_model`."""
    context, is_resumed = session.context, session.has_history()
    settings = context.settings
    log_skipped_paths(context, connection.context)
    model_id = choice.get("modelId")
    obstacle = find_profile_obstacle(context, model_id)
    # A load or a change of model rebuilds the system prompt from the profile alone.
    names = _list_profile_settings(context, instructions=is_resumed or not obstacle)
    if obstacle and names:
        raise ConfigError(format_refusal(names, obstacle))
    fields = context.get_profile_fields() | tools.build_profile_filter(settings)
    fields |= build_prompt_fields(settings)
    if settings.max_turns:
        fields["maxTurns"] = settings.max_turns
    meta = requests.build_session_meta(
        settings,
        session.id,
        profile=None if obstacle else build_profile(fields),
        hook_events=hook_events,
        plugin_directories=[_create_plugin(connection, session)] if settings.skills else [],
    )
    params = {
        "sessionId": session.id,
        "cwd": context.cwd,
        "mcpServers": requests.build_mcp_servers(settings),
        "_meta": meta | choice,
    }
    result = await connection.peer.call("session/load" if is_resumed else "session/new", params)
    response = decode_field(result, _SessionResponse) or _SessionResponse()
    if model_id not in (None, response.models.current_model_id):
        await select_model(connection, session.id, choice)
    if names:
        await check_profile(connection, session)


async def check_profile(connection: Connection, session: Session) -> None:
    """A model's agent type replaces the profile, and only the CLI knows every model's type."""
    if names := _list_profile_settings(session.context, instructions=True):
        result = await connection.peer.call("_x.ai/session/info", {"sessionId": session.id})
        info = (decode_field(result, dict) or {}).get("result") or {}
        if (agent := info.get("agentName")) != PROFILE_NAME:
            cause = f"takes an agent profile, but the CLI selected the agent {agent!r}"
            raise ConfigError(format_refusal(names, cause))


def _list_profile_settings(context: ExecutionContext, *, instructions: bool) -> list[str]:
    return [
        *(f"`{n}`" for n in ("max_turns", "tools") if getattr(context.settings, n) is not None),
        *list_profile_settings(context, instructions=instructions),
    ]


def resolve_model(
    connection: Connection, model: str | None, effort: str | None, *, is_resumed: bool
) -> Json:
    """Name the model and the effort, because the CLI's defaults are those of its last session."""
    catalog = connection.info.model_state
    default_id = None if is_resumed else catalog.current_model_id
    model_id = catalog.resolve_model(model) if model else default_id
    try:
        choice = {"modelId": model_id, "reasoningEffort": catalog.resolve_effort(model_id, effort)}
    except ValueError as error:
        raise ConfigError(error) from None
    return {name: value for name, value in choice.items() if value}


async def select_model(connection: Connection, session_id: str, choice: Json) -> None:
    """Only this request rejects an unknown model."""
    params = {"sessionId": session_id, "modelId": choice["modelId"], "_meta": choice}
    try:
        await connection.peer.call("session/set_model", params)
    except JsonRpcError as fault:
        error = parse_error(fault.code, str(fault), fault.data).error
        message = f"Couldn't set model {choice['modelId']!r}: {error and error.message}"
        raise ConfigError(message) from None


async def check_mcp_servers(connection: Connection, session: Session) -> None:
    result = await connection.peer.call("_x.ai/mcp/list", {"sessionId": session.id})
    listing = (decode_field(result, dict) or {}).get("result") or {}
    servers = msgspec.convert(listing.get("servers", []), list[_Server])
    ready_names = {server.name for server in servers if server.session.status == "ready"}
    for name in session.context.settings.mcp_servers:
        if name not in ready_names:
            raise ConfigError(f"The server `mcp_servers[{name!r}]` did not start.")


def remove_plugin(connection: Connection, session: Session) -> None:
    if session.context.settings.skills:
        shutil.rmtree(os.path.join(connection.scratch.path, session.id), ignore_errors=True)


def check_settings(session: Session) -> None:
    """Raise `ValueError` for a workspace or a skill that cannot be sent."""
    try:
        session.context.cwd.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"`cwd` is not valid UTF-8: {session.context.cwd!a}") from None
    _list_skills(session)


def _list_skills(session: Session) -> dict[str, str]:
    """Return the directory of each skill in `skills` by name."""
    skills: dict[str, str] = {}
    for value in session.context.settings.skills:
        root = os.path.realpath(os.path.join(session.context.cwd, os.path.expanduser(value)))
        names = sorted(os.listdir(root)) if os.path.isdir(root) else []
        paths = [root] if "SKILL.md" in names else [os.path.join(root, name) for name in names]
        paths = [path for path in paths if os.path.isfile(os.path.join(path, "SKILL.md"))]
        if not paths:
            raise ConfigError(f"`skills` contains {root}, which has no SKILL.md or */SKILL.md")
        for path in paths:
            if skills.setdefault(name := os.path.basename(path), path) != path:
                raise ConfigError(f"`skills` contains two skills named {name!r}")
    return skills


def _create_plugin(connection: Connection, session: Session) -> str:
    """The CLI takes a session's skills only as a plugin."""
    remove_plugin(connection, session)
    directory = os.path.join(connection.scratch.path, session.id)
    os.makedirs(os.path.join(directory, "skills"))
    with open(os.path.join(directory, "plugin.json"), "wb") as file:
        file.write(msgspec.json.encode({"name": "grokstream"}))
    for name, path in _list_skills(session).items():
        os.symlink(path, os.path.join(directory, "skills", name))
    return directory
