"""The permission policy of a run, built from its settings and the CLI's configuration."""

import contextlib
import glob
import os
import tempfile

import msgspec

from .._process.config import Layer
from .._process.context import ExecutionContext
from .._process.paths import expand_path, list_private_paths, list_protected_paths
from .._process.policy import PermissionPolicy
from .._process.trust import is_trusted, list_project_directories
from .._protocol import tools
from .._types.settings import Settings

_DEFAULT_AGENTS = ("grok-build", "grok-build-plan")
_CLAUDE_POLICY_PATH = "/etc/claude-code/managed-settings.json"
_SKILL_DIRECTORIES = ("skills", "commands")
VENDOR_DIRECTORIES = (".grok", ".agents", ".claude", ".cursor")
INSTRUCTION_FILES = (
    *("AGENTS.md", "Agents.md", "AGENT.md"),
    *("CLAUDE.md", "Claude.md", "CLAUDE.local.md"),
)
_VENDOR_INSTRUCTION_PATTERNS = ("CLAUDE*.md", "rules/*", "commands/*", "skills/*/SKILL.md")
_GROK_SKILL_DIRECTORIES = ("bundled", "server-skills", "plugins", "installed-plugins")


def create_policy(context: ExecutionContext, session_id: str) -> PermissionPolicy:
    """Build the policy of one session.

    Raises:
        ValueError: An entry of `protected_paths` is outside the workspace, or is a glob. Or an
            instruction file of an untrusted workspace links to a file that may not be read.
    """
    settings, mode = context.settings, context.settings.permissions
    read_paths = [os.path.realpath(expand_path(context, path)) for path in settings.read_paths]
    policy = PermissionPolicy(
        mode=mode,
        workspace=context.cwd,
        tools=tools.list_permitted_tools(mode) if mode in tools.CONFINED_MODES else None,
        path_arguments=tools.PATH_ARGUMENTS,
        read_paths=read_paths,
        skill_paths=_list_skill_paths(context),
        private_paths=[*list_private_paths(context), "/proc"],
        scratch_prefix=os.path.join(os.path.realpath(tempfile.gettempdir()), "grokstream-"),
        protected_paths=list_protected_paths(context),
        user_home=context.user_home,
        sessions_directory=os.path.realpath(os.path.join(context.home, "sessions")),
        session_id=session_id,
    )
    if policy.tools and settings.inherit_config:
        _check_instruction_files(context, policy)
    return policy


def needs_policy_hook(settings: Settings) -> bool:
    """Whether the CLI's own rules are not enough to enforce `permissions` in a headless run."""
    if settings.permissions == "read":
        return all(os.fspath(path) != "/" for path in settings.read_paths)
    return settings.permissions in tools.CONFINED_MODES


def find_headless_obstacle(context: ExecutionContext) -> str | None:
    """Why a headless run cannot enforce the settings on this machine, if that is known."""
    settings = context.settings
    names = list_profile_settings(context)
    if needs_policy_hook(settings):
        names.insert(0, f'`permissions="{settings.permissions}"`')
        if allows_only_managed_hooks(context):
            cause = "takes a hook, but the CLI's configuration sets `allow_managed_hooks_only`"
            return format_refusal(names[:1], f"in a headless run {cause}")
    # The flags need no profile, but they replace the lists of the user's agent.
    if any(tools.build_tool_filter(settings.tools, settings.deny)) and _find_user_agent(context):
        names.append("`deny`" if settings.tools is None else "`tools`")
    obstacle = find_profile_obstacle(context, context.get_model_id()) if names else None
    return obstacle and format_refusal(names, obstacle)


def list_profile_settings(context: ExecutionContext, *, instructions: bool = True) -> list[str]:
    """The names of the settings that an agent profile carries in both protocols."""
    values = {
        "`rules`": instructions and context.settings.rules,
        "`system_prompt`": instructions and context.settings.system_prompt,
        "`inherit_config=False`": context.get_profile_fields(),
    }
    return [name for name, value in values.items() if value]


def find_profile_obstacle(context: ExecutionContext, model_id: str | None) -> str | None:
    """Why a session cannot have grokstream's agent profile, as the `cause` of `format_refusal`."""
    if source := _find_user_agent(context):
        return f"would replace the agent that {source} selects, and its limits"
    config = context.config
    model_id = model_id or context.env.get("GROK_DEFAULT_MODEL")
    model_id = model_id or config.get_value("models", "default") or ""
    agent_type = config.get_value("model", model_id, "agent_type")
    if agent_type in (None, *_DEFAULT_AGENTS):
        return None
    return (
        f"takes an agent profile, which the CLI ignores for model {model_id!r}, "
        f'because it has `agent_type = "{agent_type}"`'
    )


def format_refusal(names: list[str], cause: str) -> str:
    return f"Enforcing {' and '.join(names)} {cause}."


def _find_user_agent(context: ExecutionContext) -> str | None:
    """The source of the agent that the user has selected in place of the default, if any."""
    for key in ("definition", "name"):
        if any(value not in _DEFAULT_AGENTS for value in context.config.list_values("agent", key)):
            return f"`[agent] {key}` in the CLI's configuration"
    if context.env.get("GROK_AGENT", "").strip() not in ("", *_DEFAULT_AGENTS):
        return "GROK_AGENT"
    if any(argument.partition("=")[0] == "--agent" for argument in context.settings.extra_args):
        return "`--agent` in `extra_args`"
    return None


def allows_only_managed_hooks(context: ExecutionContext) -> bool:
    """Whether a policy file makes the CLI skip the hooks of an agent profile."""
    config = context.config
    layers = [*config.managed, *config.requirements]
    with contextlib.suppress(OSError, ValueError), open(_CLAUDE_POLICY_PATH, "rb") as file:
        layers.append(Layer(_CLAUDE_POLICY_PATH, msgspec.json.decode(file.read(), type=dict)))
    return any(
        value is not False
        for key in ("allow_managed_hooks_only", "allowManagedHooksOnly")
        for value in config.list_values(key, layers=layers)
    )


def _list_skill_paths(context: ExecutionContext) -> list[str]:
    paths = [expand_path(context, path) for path in context.settings.skills]
    if context.settings.inherit_config:
        vendors = (os.path.join(context.user_home, name) for name in VENDOR_DIRECTORIES)
        for directory in (context.home, *vendors):
            paths += [os.path.join(directory, name) for name in _SKILL_DIRECTORIES]
        paths += [os.path.join(context.home, name) for name in _GROK_SKILL_DIRECTORIES]
        for path in context.config.get_value("skills", "paths") or ():
            path = context.user_home + path[1:] if path.startswith("~/") else path
            paths += [path] if os.path.isabs(path) else []
    # The repository's skills above the workspace. A symlink there could point anywhere.
    candidates = (
        os.path.join(directory, vendor, name)
        for directory in list_project_directories(context.cwd)[1:]
        for vendor in VENDOR_DIRECTORIES
        for name in _SKILL_DIRECTORIES
    )
    return paths + [p for p in candidates if os.path.isdir(p) and os.path.realpath(p) == p]


def _check_instruction_files(context: ExecutionContext, policy: PermissionPolicy) -> None:
    """CLI 1.0.5 sends these files to the model even from an untrusted workspace, with no tool."""
    directories = list_project_directories(context.cwd)
    for directory in directories:
        patterns = [*INSTRUCTION_FILES]
        for vendor in VENDOR_DIRECTORIES:
            if os.access(os.path.join(directory, vendor), os.F_OK):
                patterns += (f"{vendor}/{pattern}" for pattern in _VENDOR_INSTRUCTION_PATTERNS)
        for name in (name for p in patterns for name in glob.iglob(p, root_dir=directory)):
            target = os.path.realpath(path := os.path.join(directory, name))
            is_external = target != path and not target.startswith(f"{directories[-1]}/")
            if is_external and policy.find_read_denial(path) and not is_trusted(context, context):
                raise ValueError(
                    f"{path} links to {target}, outside the workspace, and the CLI could send it "
                    "to the model. Add that file to `read_paths`, or set `trust_workspace=True`."
                )
