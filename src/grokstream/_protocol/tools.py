"""The table of the CLI's tools, and the filters and flags that are derived from it.

The CLI ignores a name that it does not know, which can leave every tool on, so names are validated.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from .._types.settings import Settings


class Tool(NamedTuple):
    access: Literal["none", "read", "search", "write", "execute", "other"]
    """`"none"` uses no file of the user's, and `"search"` reads every file below a directory.
    `"other"` has effects that no policy can confine."""
    filter_name: str | None = None
    """The name in the CLI's tool filters, if it differs from the name that the model sees."""
    variant_of: str | None = None
    """The tool that this one replaces under other remote settings or another agent type."""
    bypasses_client: bool = False
    """Whether it accesses files or the network without asking an ACP client to do so."""


TOOLS = {
    "read_file": Tool("read"),
    "list_dir": Tool("read", bypasses_client=True),
    "grep": Tool("search", bypasses_client=True),
    "lsp": Tool("search", bypasses_client=True),
    "write": Tool("write"),
    "search_replace": Tool("write"),
    "hashline_read": Tool("read", variant_of="read_file", bypasses_client=True),
    "hashline_grep": Tool("search", variant_of="grep", bypasses_client=True),
    "hashline_edit": Tool("write", variant_of="search_replace", bypasses_client=True),
    "grep_files": Tool("search", variant_of="grep", bypasses_client=True),
    "apply_patch": Tool("write", variant_of="search_replace", bypasses_client=True),
    "read": Tool("read", variant_of="read_file", bypasses_client=True),
    "glob": Tool("search", variant_of="list_dir", bypasses_client=True),
    "edit": Tool("write", variant_of="search_replace", bypasses_client=True),
    "run_terminal_command": Tool("execute", "run_terminal_cmd"),
    "monitor": Tool("execute"),
    "get_command_or_subagent_output": Tool("none", "get_task_output"),
    "kill_command_or_subagent": Tool("none", "kill_task"),
    "wait_commands_or_subagents": Tool("none", "wait_tasks"),
    "todo_write": Tool("none"),
    "enter_plan_mode": Tool("none"),
    "exit_plan_mode": Tool("none"),
    "ask_user_question": Tool("none"),
    "web_search": Tool("none"),
    "x_search": Tool("none"),
    "memory_search": Tool("none", bypasses_client=True),
    "memory_get": Tool("none", bypasses_client=True),
    "search_tool": Tool("none"),
    "use_tool": Tool("other"),
    "spawn_subagent": Tool("other", "task", bypasses_client=True),
    "web_fetch": Tool("other", bypasses_client=True),
    "workflow": Tool("other", bypasses_client=True),
    "scheduler_create": Tool("other", bypasses_client=True),
    "scheduler_delete": Tool("other", bypasses_client=True),
    "scheduler_list": Tool("other", bypasses_client=True),
    "image_gen": Tool("other", bypasses_client=True),
    "image_edit": Tool("other", bypasses_client=True),
    "image_to_video": Tool("other", bypasses_client=True),
    "reference_to_video": Tool("other", bypasses_client=True),
}
PATH_ARGUMENTS = ("target_file", "file_path", "filePath", "target_directory", "dir_path", "path")
"""Every argument in which a file tool takes a path. Each is checked in a call to any of them."""

FUNCTION_SERVER = "grokstream"
MCP_TOOLS = ("search_tool", "use_tool")
SPAWNING_TOOLS = ("spawn_subagent", "workflow", "scheduler_create")
CONFINED_MODES = ("read", "edit", "execute")

# The CLI adds this tool for `schema=`. No filter knows it.
_OUTPUT_TOOL = "StructuredOutput"
_UNSELECTABLE_TOOLS = ("send_feedback", "update_goal")
_SEARCH_TOOLS = ("web_search", "x_search")
# A tool list keeps these with `spawn_subagent`, and only with it.
_TASK_CONTROLS = (
    "get_command_or_subagent_output",
    "kill_command_or_subagent",
    "wait_commands_or_subagents",
)
# No deny rule of the CLI covers these.
_TOOLS_WITHOUT_RULE = tuple(
    name
    for name, tool in TOOLS.items()
    if tool.access == "other" and name not in ("use_tool", "spawn_subagent", "web_fetch")
)

_RULE_NAMES = ("Bash", "Read", "Edit", "Write", "Grep", "Glob", "MCPTool", "WebFetch", "WebSearch")
_CONFINED_FLAGS = ["--permission-mode=dontAsk", "--deny=Bash", "--deny=MCPTool", "--deny=WebFetch"]
_MODE_FLAGS = {
    "read": [*_CONFINED_FLAGS, "--deny=Edit"],
    "edit": [*_CONFINED_FLAGS, "--allow=Edit(./**)"],
    "full": ["--permission-mode=bypassPermissions"],
    "rules": ["--permission-mode=dontAsk"],
}


def is_read_only(tool_name: str) -> bool:
    tool = TOOLS.get(tool_name)
    return tool.access in ("none", "read", "search") if tool else tool_name == _OUTPUT_TOOL


def list_permitted_tools(mode: str) -> dict[str, str]:
    """The access of each tool that one of `CONFINED_MODES` permits, if its paths are permitted."""
    accesses = {"read": (), "edit": ("write",), "execute": ("write", "execute")}[mode]
    return {_OUTPUT_TOOL: "none"} | {
        name: tool.access
        for name, tool in TOOLS.items()
        if (is_read_only(name) or tool.access in accesses)
        and not (mode == "execute" and tool.bypasses_client)
    }


def check_rule(setting: str, rule: str) -> None:
    """Refuse a rule that the CLI would split, or would accept and never match."""
    match = re.fullmatch(r"(\w+)(?:\((.*)\))?", rule, re.DOTALL)
    pattern = (match and match[2]) or ""
    if "," in rule:
        cause = "the CLI splits a rule at a comma; write two rules, or `?` for the comma"
    elif re.fullmatch(r"\*|mcp__[\w*-]+", rule):
        return
    elif not match or match[1] not in _RULE_NAMES:
        cause = f"a rule is Name or Name(pattern), where Name is one of {', '.join(_RULE_NAMES)}"
    elif re.search(r"[^/]\*\*|\*\*[^/]|\[!?\]?[^]]*$", pattern):
        cause = "its pattern is no valid glob: `**` stands alone between slashes, `[` needs a `]`"
    elif pattern.startswith("~") and match[1] != "Bash":
        cause = "the CLI does not expand `~` in a rule; write the full path"
    else:
        return
    raise ValueError(f"`{setting}` cannot hold {rule!r}: {cause}")


def check_tools(tools: Sequence[str], mode: str) -> None:
    known = [name for name, tool in TOOLS.items() if not tool.variant_of]
    for name in tools:
        if name not in known:
            raise ValueError(f"`tools` holds the unknown {name!r}. Known: {', '.join(known)}")
        if name in _list_excluded_tools(mode):
            raise ValueError(f"`tools` holds {name!r}, which `permissions={mode!r}` rules out")
        if name in _TASK_CONTROLS and "spawn_subagent" not in tools:
            raise ValueError(f"`tools` holds {name!r}, which comes only with 'spawn_subagent'")


def list_requested_tools(settings: Settings) -> list[str] | None:
    """`settings.tools`, and the tools through which `functions` and `mcp_servers` are called."""
    if settings.tools is None:
        return None
    return [*settings.tools, *(MCP_TOOLS if settings.functions or settings.mcp_servers else ())]


def find_unexpected_tools(offered: Iterable[str], tools: Sequence[str]) -> list[str]:
    """The tools in `offered` that `tools` does not allow. MCP tools are listed, but not offered."""
    expected = {*_add_variants(tools), _OUTPUT_TOOL}
    expected.update(_TASK_CONTROLS if "spawn_subagent" in tools else ())
    return [name for name in offered if name not in expected and "__" not in name]


def build_profile_filter(settings: Settings) -> dict[str, Any]:
    """The `tools` and `disallowedTools` fields of an ACP session's profile, if it needs them."""
    excluded = _list_excluded_tools("execute") if settings.permissions == "execute" else ()
    # The CLI takes the short name for a ban on every task, which disables background commands.
    excluded = ["GrokBuild:task" if name == "spawn_subagent" else name for name in excluded]
    kept, removed = build_tool_filter(list_requested_tools(settings), settings.deny, excluded)
    return {name: value for name, value in (("tools", kept), ("disallowedTools", removed)) if value}


def build_tool_filter(
    tools: Sequence[str] | None, deny: Sequence[str] = (), excluded: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """The names to keep and the names to remove, as the CLI's filters spell them."""
    kept, removed = [], list(excluded)
    if tools is not None:
        # An empty list would mean every tool, and the two MCP tools stay unless they are removed.
        kept = _add_variants(tools) or list(MCP_TOOLS)
        removed += [name for name in MCP_TOOLS if name not in tools]
        if "x_search" in tools:  # With this name in it, the list binds only the hosted tools.
            removed += find_unexpected_tools([*TOOLS, *_UNSELECTABLE_TOOLS], tools)
    # A hosted search runs on the server, where no deny rule is evaluated.
    if any(rule == "*" or rule.startswith("WebSearch") for rule in deny):
        removed += _SEARCH_TOOLS
    return _get_filter_names(kept), _get_filter_names(removed)


def build_permission_flags(settings: Settings) -> list[str]:
    """The permission flags of a headless run."""
    mode = settings.permissions
    kept, removed = build_tool_filter(settings.tools, settings.deny, _list_excluded_tools(mode))
    removed += ["send_feedback"] if mode in CONFINED_MODES else []
    return [
        *_MODE_FLAGS[mode],
        *(f"--allow={rule}" for rule in settings.allow),
        *(f"--deny={rule}" for rule in settings.deny),
        *([f"--tools={','.join(kept)}"] if kept else []),
        *([f"--disallowed-tools={','.join(removed)}"] if removed else []),
    ]


def _list_excluded_tools(mode: str) -> Sequence[str]:
    if mode == "execute":
        return [name for name, tool in TOOLS.items() if tool.bypasses_client]
    return _TOOLS_WITHOUT_RULE if mode in CONFINED_MODES else ()


def _add_variants(tools: Sequence[str]) -> list[str]:
    return [name for name, tool in TOOLS.items() if name in tools or tool.variant_of in tools]


def _get_filter_names(tools: Sequence[str]) -> list[str]:
    return [(name in TOOLS and TOOLS[name].filter_name) or name for name in dict.fromkeys(tools)]
