"""The environment variables of a CLI process."""

import os
lazy import shutil

from .config import ENDPOINT_KEY_VARIABLE
from .context import ExecutionContext
from .credentials import XAI_KEY_VARIABLES, list_credential_variables
from .home import add_private_home
from .overlay import build_overlay
from .scratch import ScratchDirectory
from .trust import get_trust_variables, log_skipped_paths

_LOGIN_VARIABLES = ("GROK_AUTH", "GROK_OIDC_", "GROK_OAUTH2_")
# With a login, xAI's remote settings can enable each of these, and each uploads a session's text.
_NO_UPLOADS = {
    "GROK_SESSION_REGISTRY": "0",
    "GROK_STORAGE_MODE": "local",
    "GROK_TELEMETRY_TRACE_UPLOAD": "0",
}


def build_environment(context: ExecutionContext, scratch: ScratchDirectory) -> dict[str, str]:
    """Return the CLI's complete environment, and add the files that it names to `scratch`."""
    settings = context.settings
    log_skipped_paths(context, context)
    variables = get_trust_variables(context) | _get_endpoint_key(context)
    if "RUST_LOG" not in context.env and _can_hide_variables(context):
        variables["RUST_LOG"] = "off"  # The headless default. Over ACP, tool errors fill stderr.
    if settings.endpoint or not settings.inherit_config:
        variables |= add_private_home(context, scratch)
    if _can_use_empty_login(context):
        # Without a login file, the CLI sleeps for 200 ms in case that file appears.
        variables["GROK_AUTH_PATH"] = scratch.add_file("login/auth.json", b"{}")
    env = {**_get_defaults(context), **context.env, **variables}
    if settings.permissions not in ("full", "rules"):
        env.pop("RIPGREP_CONFIG_PATH", None)  # with `--follow`, `grep` would leave the workspace
    if settings.permissions in ("read", "edit") and not shutil.which("sh", path=env.get("PATH")):
        env["PATH"] = os.pathsep.join([*os.get_exec_path(env), os.defpath])  # Hooks need `sh`.
    # A `grok` that the agent runs must not inherit this run's trust or its empty login.
    hidden = [name for name in variables if variables[name] != context.env.get(name)]
    hidden = [name for name in hidden if name not in ("HOME", "GROK_HOME")]
    hidden += list_credential_variables(context.config)
    return env | {"GROK_CONFIG": build_overlay(context.config, env, hidden)}


def _get_defaults(context: ExecutionContext) -> dict[str, str]:
    """The variables that apply unless the user has set or removed them."""
    defaults = {
        # Each of these resends the conversation, in a request that no usage figure counts.
        "GROK_TURN_SUMMARY": "0",
        "GROK_TITLE_REFRESH": "0",
        # The title request goes to xAI whatever the session's model is, and has no switch. This
        # name is not a valid HTTP header value, so the request fails before it has a connection.
        "GROK_SESSION_SUMMARY_MODEL": "no\x01title",
    }
    config = context.config
    if not (config.get_value("mcp", "max_output_bytes") or "MAX_MCP_OUTPUT_BYTES" in context.env):
        defaults["GROK_MAX_MCP_OUTPUT_BYTES"] = str(32 * 2**20)  # the CLI's default is 20 kB
    if not config.get_value("toolset", "ask_user_question", "timeout_secs"):
        defaults["GROK_ASK_USER_QUESTION_TIMEOUT_SECS"] = str(365 * 24 * 3600)
    # Any configured model counts, because the sessions of one process can differ in their model.
    if any("base_url" in model for model in config.list_entries("model", "model_providers")):
        defaults |= _NO_UPLOADS
    return {name: value for name, value in defaults.items() if name not in context.settings.env}


def _get_endpoint_key(context: ExecutionContext) -> dict[str, str]:
    """The CLI sends the xAI login or key to a model that has no key, so an endpoint has one."""
    if (endpoint := context.settings.endpoint) is None:
        return {}
    if (name := endpoint.api_key_env) is None:
        return {ENDPOINT_KEY_VARIABLE: "none"}
    if name in XAI_KEY_VARIABLES:
        raise ValueError(
            f"`endpoint.api_key_env` cannot be {name}: an endpoint never gets that key"
        )
    if not context.env.get(name, "").strip():
        raise ValueError(f"`endpoint.api_key_env` is {name}, but that variable is unset or empty")
    return {}


def _can_use_empty_login(context: ExecutionContext) -> bool:
    """Whether there is no login, and nothing by which this process could create one."""
    config = context.config
    return not (
        context.has_login()
        or any(name.startswith(_LOGIN_VARIABLES) for name in context.env)
        or config.list_values("auth")
        or config.list_values("grok_com_config")
        or not _can_hide_variables(context)
    )


def _can_hide_variables(context: ExecutionContext) -> bool:
    """A requirements layer can stop the overlay from hiding a variable from commands."""
    config = context.config
    return not config.list_values("shell_environment_policy", layers=config.requirements)
