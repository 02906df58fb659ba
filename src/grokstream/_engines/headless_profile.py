"""A headless run's agent profile: its instructions, its policy, and the proof that it is loaded."""

import marshal
import os
import sys
from typing import Any
lazy import shlex

from .._process import hook, policy
from .._process.context import ExecutionContext
from .._process.interpreter import build_interpreter_environment, find_interpreter
from .._process.launcher import BOOTSTRAP, load_bytecode
from .._process.scratch import ScratchDirectory
from .._process.supervisor.hook_check import get_log_size
from .._protocol.profile import build_profile, build_prompt_fields
from .._sessions.session import Session
from .._sessions.store import SessionStore
from .policy import allows_only_managed_hooks, create_policy, needs_policy_hook

_HOOK_TIMEOUT = 24 * 3600
"""The CLI runs the tool if its hook times out, so the run's own timeouts must come first."""


def build_headless_profile(session: Session, scratch: ScratchDirectory) -> dict[str, Any] | None:
    """Return the profile, if the run needs one, and add the files that it names to `scratch`."""
    context, settings = session.context, session.context.settings
    # As flags, `rules` and `system_prompt` would show in `ps`.
    fields = context.get_profile_fields() | build_prompt_fields(settings)
    needs_hook = needs_policy_hook(settings)
    if needs_hook or (fields and not allows_only_managed_hooks(context)):
        commands = {"UserPromptSubmit": f": > {_quote_word(_get_marker_path(scratch))}"}
        if needs_hook:
            commands["PreToolUse"] = _add_policy_hook(context, session.id, scratch)
        fields["hooks"] = {
            event: [{"hooks": [{"type": "command", "command": command, "timeout": _HOOK_TIMEOUT}]}]
            for event, command in commands.items()
        }
    return build_profile(fields)


def build_hook_check(session: Session, scratch: ScratchDirectory) -> tuple[Any, ...]:
    """Return the arguments of the supervisor's `HookCheck`. The session must be restored."""
    store = SessionStore(session.context.home)
    parent = store.find_workspace_directory(session.context.cwd)
    log_offset = get_log_size(session.get_directory())
    return _get_marker_path(scratch), store.root, parent, session.id, log_offset


def _add_policy_hook(context: ExecutionContext, session_id: str, scratch: ScratchDirectory) -> str:
    # The agent could edit a virtual environment, so the hook runs on the interpreter behind it.
    interpreter = os.path.realpath(find_interpreter())
    session_policy = create_policy(context, session_id)
    prefixes = {os.path.dirname(os.path.dirname(interpreter)), os.path.realpath(sys.base_prefix)}
    session_policy.protected_paths += [
        prefix for prefix in prefixes if prefix.startswith(context.cwd.rstrip("/") + "/")
    ]
    program = marshal.dumps((load_bytecode((policy, hook)), vars(session_policy)))
    variables = (f"{n}={_quote_word(v)}" for n, v in build_interpreter_environment().items())
    argv = map(_quote_word, (interpreter, "-I", "-S", "-X", "utf8", "-c", BOOTSTRAP, "3"))
    path = _quote_word(scratch.add_file("hook", program))
    # The CLI runs the tool after any failure of the hook but exit code 2.
    return f"{' '.join([*variables, *argv])} 3< {path} || exit 2"


def _get_marker_path(scratch: ScratchDirectory) -> str:
    return os.path.join(scratch.path, "hooks-loaded")


def _quote_word(word: str) -> str:
    """Quote for the shell, and for the CLI, which expands `$NAME` even between quotes."""
    return shlex.quote(word).replace("$", "$''")
