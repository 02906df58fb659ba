"""The execution context of a run: its workspace, executable, home directory and environment."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
lazy import pwd
lazy import shutil

from .._types.errors import GrokError, GrokNotFound
from .._types.settings import SecretMapping, Settings
from .config import ENDPOINT_MODEL_ID, Config
from .credentials import Redactor


@dataclass(frozen=True)
class WorkspaceCopy:
    """The private copy of a repository in which a run works, in place of the original."""

    root: str
    """The copy's root directory."""
    origin: str
    """The original's root directory."""
    ignored_paths: tuple[str, ...]
    """Relative paths that git ignores. They exist in the original only."""
    git_paths: tuple[str, ...]
    """Absolute paths outside `root` that git must read to work in the copy."""


class ExecutionContext:
    """The settings, resolved against this machine as it is now."""

    def __init__(
        self, settings: Settings, copy: WorkspaceCopy | None = None, *, needs_cwd: bool = True
    ) -> None:
        if sys.platform == "win32":
            raise GrokError(
                "grokstream does not run the CLI on Windows, where it cannot promise to end "
                "every process. Use WSL. `parse_line` and `reduce` work here."
            )
        self.settings = settings
        self.cwd = os.path.realpath(os.path.expanduser(settings.cwd or "."))
        if needs_cwd and not os.path.isdir(self.cwd):
            problem = "is not a directory" if os.path.exists(self.cwd) else "does not exist"
            raise ValueError(f"`cwd` {problem}: {self.cwd}")
        self.copy = copy
        if copy:
            self.cwd = os.path.normpath(
                os.path.join(copy.root, os.path.relpath(self.cwd, copy.origin))
            )
        inherited = os.environ if settings.inherit_env else {}
        env = {**inherited, **settings.env}
        self.env: Mapping[str, str] = SecretMapping(
            {name: value for name, value in env.items() if value is not None}
        )
        self.user_home = os.path.join(self.cwd, self.env.get("HOME") or _get_account_home())
        self._default_home = os.path.join(self.user_home, ".grok")
        self.home = os.path.join(self.cwd, self.env.get("GROK_HOME") or self._default_home)
        login_path = self.env.get("GROK_AUTH_PATH") or os.path.join(self.home, "auth.json")
        self.login_path = os.path.join(self.cwd, login_path)
        self.login_lock = os.path.join(os.path.dirname(self.login_path), "auth.json.lock")

    @cached_property
    def config(self) -> Config:
        """The CLI's effective configuration, read from disk on first use."""
        return Config(self.settings, self.env, self.home, self.cwd)

    def has_login(self) -> bool:
        """Whether a login file exists now."""
        return os.path.exists(self.login_path)

    def get_model_id(self) -> str | None:
        """The id of the model to select, or `None` for the CLI's default."""
        return ENDPOINT_MODEL_ID if self.settings.endpoint else self.settings.model

    def get_profile_fields(self) -> dict[str, Any]:
        """The fields that the agent profile must have for the settings to hold."""
        if self.settings.trust_workspace:
            return {}
        fields = {"discoverSkills": bool(self.settings.skills)}  # `skills` needs discovery.
        if self.settings.inherit_config:
            # During a turn, discovery would follow a symlink that a command has just created.
            return fields if self.settings.permissions == "execute" else {}
        return {"agentsMd": False, **fields}  # CLI 1.0.5 loads both from an untrusted workspace.

    def find_executable(self) -> str:
        """The absolute path of the CLI."""
        search_path = self.env.get("PATH", os.environ.get("PATH"))
        if self.settings.executable is None:
            homes = dict.fromkeys((self.home, self._default_home))
            candidates = ["grok", *(os.path.join(home, "bin", "grok") for home in homes)]
        else:
            candidates = [os.path.expanduser(self.settings.executable)]
        for candidate in candidates:
            if found := shutil.which(candidate, path=search_path):
                return os.path.abspath(found)
        tried = ", ".join(c if os.sep in c else f"{c} on PATH" for c in candidates)
        raise GrokNotFound(
            f"Found no executable Grok Build CLI (tried {tried}). "
            "Install it with `npm install -g @xai-official/grok`, or set `executable`."
        )

    def redact(self, text: str) -> str:
        """Replace every credential in `text` with a label."""
        return text and self._redactor.redact(text)

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor(self.settings, self.env, self.config)


def _get_account_home() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return os.path.expanduser("~")
