"""The settings of a `Grok`, each declared once. `_protocol.validation` checks them."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .budget import Budget
from .events import Question, ToolCall, ToolResult
from .result import Observer

type StrPath = str | os.PathLike[str]
type MaybeAwaitable[T] = T | Awaitable[T]

Permissions = Literal["read", "edit", "execute", "full", "rules"]
ProtocolName = Literal["auto", "headless", "acp"]


class SecretMapping[V](Mapping[str, V]):
    """An immutable mapping whose `repr` shows keys only, because a value can be a credential."""

    def __init__(self, values: Mapping[str, V]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> V:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: ..." for name in self) + "}"


@dataclass(frozen=True)
class Hooks:
    """Callbacks around the agent's work. Each may be sync or async."""

    pre_tool_use: Callable[[ToolCall], MaybeAwaitable[str | None]] | None = None
    """Called before every tool call. A returned string denies the call, with that reason."""
    post_tool_use: Callable[[ToolCall, ToolResult], object] | None = None
    """Called after every tool call that ran."""
    stop: Callable[[str], MaybeAwaitable[str | None]] | None = None
    """Called with the answer. A returned string goes to the agent, which continues."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible model server. The xAI key and login are never sent to it."""

    base_url: str
    """The API's root, such as `"http://127.0.0.1:8080/v1"`."""
    model: str
    """The model's name on that server."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the server's key, if it needs one."""
    api_backend: Literal["chat_completions", "responses"] = "chat_completions"
    """The API that the server implements."""
    context_window: int = 128_000
    """The model's context size in tokens. The CLI compacts the history before it is reached."""


@dataclass(frozen=True)
class Bubblewrap:
    """The default executor: each command runs in a bubblewrap sandbox."""

    network: bool = False
    """Whether commands share the host's network."""
    write_paths: Sequence[StrPath] = ()
    """Paths outside the workspace that commands may change."""
    env: Mapping[str, str] = SecretMapping({})
    """Additional environment variables for commands."""


type Executor = Bubblewrap | Callable[[str, Path], Sequence[str]]
type Verifier = str | Callable[[Path], MaybeAwaitable[bool | str]]


@dataclass(frozen=True, kw_only=True)
class Settings:
    executable: StrPath | None = None
    """The CLI. By default `grok` on PATH, else `$GROK_HOME/bin/grok`, else `~/.grok/bin/grok`."""
    cwd: StrPath | None = None
    """The workspace. By default the current directory."""
    env: Mapping[str, str | None] = SecretMapping({})
    """Variables that override the inherited ones. `None` removes one."""
    inherit_env: bool = True
    """Whether the CLI inherits this process's environment."""
    inherit_config: bool = True
    """Whether the user's and the workspace's hooks, MCP servers, skills and rules apply."""
    trust_workspace: bool = False
    """Whether to load the workspace's AGENTS.md, skills, hooks and MCP servers."""
    protocol: ProtocolName = "auto"
    """How a one-shot run drives the CLI. `"auto"` is headless, unless a setting needs ACP."""
    extra_args: Sequence[str] = ()
    """Additional CLI flags. One that a setting or grokstream itself controls is refused."""

    permissions: Permissions = "read"
    """What the agent may do: `"read"`, `"edit"`, `"execute"`, `"rules"` or `"full"`."""
    read_paths: Sequence[StrPath] = ()
    """Files and directories outside the workspace that the agent may read."""
    protected_paths: Sequence[StrPath] = ()
    """Paths in the workspace that neither file tools nor commands may change."""
    executor: Executor = Bubblewrap()
    """Runs the commands of `"execute"` and `verify`: a `Bubblewrap`, or a function from the
    command and its directory to an argv."""
    allow: Sequence[str] = ()
    """The CLI's allow rules, such as `"Bash(git *)"`. Needs `permissions="rules"`."""
    deny: Sequence[str] = ()
    """The CLI's deny rules. They take precedence over everything else."""
    tools: Sequence[str] | None = None
    """The only tools that the model is offered. By default the CLI's own set."""
    sandbox: str | None = None
    """The CLI's sandbox profile, such as `"workspace"` or `"strict"`."""

    model: str | None = None
    """The model, as `grok models` lists it."""
    endpoint: Endpoint | None = None
    """A model server to use in place of the configured ones."""
    effort: str | None = None
    """The reasoning effort, for a model that has one."""
    rules: str | None = None
    """Text to append to the system prompt."""
    system_prompt: str | None = None
    """Text that replaces the CLI's system prompt."""
    skills: Sequence[StrPath] = ()
    """Directories of skills."""
    functions: Sequence[Callable[..., Any]] = ()
    """Typed Python functions, sync or async, for the agent to use as tools."""
    mcp_servers: Mapping[str, Mapping[str, Any]] = SecretMapping({})
    """MCP servers by name, stdio or HTTP, in the format of `.mcp.json`."""

    approve: Callable[[ToolCall], MaybeAwaitable[bool | str]] | None = None
    """Decides each call that `permissions` would deny: `True`, or `False` or the reason."""
    approve_plan: Callable[[str], MaybeAwaitable[bool | str]] | None = None
    """Starts the run in plan mode, and decides the plan: `True`, or `False` or feedback."""
    on_question: Callable[[Question], MaybeAwaitable[str | Sequence[str]]] | None = None
    """Answers the agent's questions with a label, several labels or free text."""
    hooks: Hooks = Hooks()
    """Callbacks before and after each tool call, and when the agent stops."""
    observer: Callable[[Any, str], Observer] | None = None
    """Called with this `Grok` and the prompt as each run starts. Its result observes the run."""

    worktree: bool = False
    """Whether each run or conversation works in a private copy of the git workspace."""
    verify: Verifier | None = None
    """The check that the final files must pass: a shell command, or a function of the directory
    that returns `True` or the reason for failure."""
    max_attempts: int = 3
    """The maximum number of times that `verify` runs in one run."""

    budget: Budget | None = None
    """A limit on cost or tokens, shared by everything that is given the same object."""
    max_turns: int | None = None
    """The maximum number of model responses for one prompt."""
    timeout: float | None = None
    """Seconds for a whole run."""
    idle_timeout: float | None = 900
    """Seconds that the CLI may go without output."""
