"""The permission policy: what `"read"`, `"edit"` and `"execute"` allow, one tool call at a time.

The CLI's own rules compare the spelling of a path, so a symlink gets past them. This policy
resolves each path. The headless hook runs this module without its package, once for each call, so
it imports only what the interpreter can load at almost no cost.
"""

import os
lazy from collections.abc import Iterable, Mapping
lazy from typing import Any

# A change to any of these could make git, a shell or an agent run commands later.
PROTECTED_NAMES = frozenset(
    {
        *(".git", ".grok", ".claude", ".cursor", ".mcp.json", ".ssh", ".envrc", ".profile"),
        *(".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".login", ".logout"),
        *(".zshrc", ".zshenv", ".zprofile", ".zlogin", ".zlogout", ".kshrc", ".cshrc", ".tcshrc"),
        *(".inputrc", ".xprofile"),
    }
)

_MAX_SYMLINKS = 40
_QUOTES = "\"'"


class PermissionPolicy:
    """The policy of one session. Every attribute is plain data, and every path is absolute."""

    def __init__(
        self,
        *,
        mode: str,
        workspace: str,
        tools: dict[str, str] | None,
        path_arguments: tuple[str, ...],
        read_paths: list[str],
        skill_paths: list[str],
        private_paths: list[str],
        scratch_prefix: str,
        protected_paths: list[str],
        user_home: str,
        sessions_directory: str,
        session_id: str,
    ) -> None:
        self.mode = mode
        self.workspace = workspace
        self.tools = tools
        """The access of each permitted tool, or `None` if the mode confines nothing."""
        self.path_arguments = path_arguments
        self.read_paths = read_paths
        self.skill_paths = skill_paths
        """The user's skill directories. Unlike the other paths, these are not yet resolved."""
        self.private_paths = private_paths
        """Paths with credentials. Only a readable path inside one of them overrides it."""
        self.scratch_prefix = scratch_prefix
        """With 24 more characters, the private directory of a run. It has the hook's code."""
        self.protected_paths = protected_paths
        self.user_home = user_home
        self.sessions_directory = sessions_directory
        self.session_id = session_id

    def uses_paths(self, tool_name: str) -> bool:
        return (self.tools or {}).get(tool_name) in ("read", "search", "write")

    def find_denial(
        self, tool_name: str, arguments: Mapping[str, Any], cwd: str | None = None
    ) -> str | None:
        """Why `permissions` does not allow this call, or `None` if it does. Never raises.

        `cwd` is the calling agent's directory. A subagent's can differ from the workspace.
        """
        if self.tools is None:
            return None
        access = self.tools.get(tool_name)
        if access in ("none", "execute"):
            return None
        try:
            paths = self.list_paths(tool_name, arguments, cwd)
            if access is None:
                is_plan = tool_name in ("write", "search_replace") and paths
                if is_plan and all(self._is_plan_file(_resolve_path(path)) for path in paths):
                    return None
                return f'`{tool_name}` is not permitted: this run has "{self.mode}" permissions.'
            if not paths and access != "search":
                return f"The call to `{tool_name}` has no path argument."
        except (OSError, ValueError, TypeError, AttributeError) as error:
            return f"The arguments of `{tool_name}` cannot be checked: {error}"
        denials = (self._find_path_denial(path, access) for path in paths or [cwd or "."])
        return next(filter(None, denials), None)

    def find_mcp_input_denial(self, arguments: Mapping[str, Any], cwd: str | None) -> str | None:
        """Why a call to `use_tool` may not take its input from the file that it names, if any."""
        paths = filter(None, (arguments.get("file"), arguments.get("tool_input_file")))
        denials = (self.find_denial("read_file", {"target_file": path}, cwd) for path in paths)
        return next(filter(None, denials), None)

    def find_read_denial(self, path: str) -> str | None:
        """Why `path`, which is literal and absolute or relative to the workspace, is unreadable."""
        return self._find_path_denial(path, "read")

    def find_write_denial(self, path: str) -> str | None:
        """Why `path`, which is literal and absolute or relative to the workspace, is unwritable."""
        return self._find_path_denial(path, "write")

    def list_paths(
        self, tool_name: str, arguments: Mapping[str, Any], cwd: str | None = None
    ) -> list[str]:
        """Every path that the CLI may open for these arguments."""
        cwd = cwd or self.workspace
        values = [arguments.get(name) for name in self.path_arguments]
        if tool_name == "apply_patch":
            lines = (line.strip() for line in arguments.get("patch", "").split("\n"))
            values += [line.partition(": ")[2] or None for line in lines if line.startswith("***")]
        paths: list[str] = []
        for value in values:
            if value is not None:
                # Some tools take the value literally, and some remove `..` before they open it.
                for path in (self._normalize_path(value, cwd), os.path.join(cwd, value)):
                    paths += [path, os.path.normpath(path), *_list_whitespace_variants(path)]
        return list(dict.fromkeys(paths))

    def _normalize_path(self, value: str, cwd: str) -> str:
        """Repair a path argument in the ways that the CLI does."""
        # Unlike the CLI, `str.strip` would remove these.
        if any(character in value for character in "\x1c\x1d\x1e\x1f"):
            raise ValueError(f"{value!r} contains a control character")
        value = value.strip()
        path = value.strip(_QUOTES).strip()
        if value.startswith(tuple(_QUOTES)) and value.endswith(tuple(_QUOTES)):
            while path.endswith(("\\n", "\\r", "\\t")):
                path = path[:-2].rstrip()
        if path == "~" or path.startswith("~/"):
            if ".." in path.split("/"):  # The CLI's HOME can be a directory of links to the user's.
                raise ValueError(f"{value!r} has `..` after `~`")
            path = self.user_home + path[1:]
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if is_within("/" + "/".join(parts), cwd):
            return "/" + "/".join(parts)  # The CLI restores a missing leading slash.
        return os.path.join(cwd, path)

    def _find_path_denial(self, path: str, access: str) -> str | None:
        if self.tools is None or (access != "write" and "/" in self.read_paths):
            return None
        try:
            path = os.path.join(self.workspace, path)
            target = _resolve_path(path)
            if access == "write":
                cause = None if self._is_plan_file(target) else self._check_write(path, target)
            else:
                cause = self._check_read(target, is_recursive=access == "search")
        except (OSError, ValueError) as error:
            cause = f"cannot be resolved: {error}"
        return cause and f"Access is denied: {path!r} {cause}."

    def _check_read(self, target: str, is_recursive: bool) -> str | None:
        if self._is_session_file(target):
            return None
        roots = [self.workspace, *self.read_paths]
        if cause := self._check_roots(target, roots, is_recursive):
            return self._check_roots(target, self._list_skill_roots(), is_recursive) and cause
        return None

    def _check_write(self, path: str, target: str) -> str | None:
        if self.mode == "read":
            return 'is read-only under "read" permissions'
        links = (os.path.join(self.workspace, name) for name in PROTECTED_NAMES)
        protected = [*self.protected_paths, *map(os.path.realpath, filter(os.path.islink, links))]
        # A tool that deletes or renames a symlink changes the directory entry, not the target.
        directory, name = os.path.split(path)
        for changed in (target, os.path.join(_resolve_path(directory), name)):
            if cause := self._check_roots(changed, [self.workspace], is_recursive=False):
                return cause
            if any(is_within(changed.casefold(), root.casefold()) for root in protected):
                return "is protected in this run"
        for spelling in (target, path):
            if PROTECTED_NAMES.intersection(
                spelling.removeprefix(self.workspace).casefold().split("/")
            ):
                return "is protected, because a change to it could run commands"
        if os.path.isfile(target) and os.stat(target).st_nlink > 1:
            return "is a hard link, so a change to it could reach outside the workspace"
        return None

    def _check_roots(self, target: str, roots: Iterable[str], is_recursive: bool) -> str | None:
        """Why none of `roots` gives access to `target`."""
        root = max((root for root in roots if is_within(target, root)), key=len, default=None)
        if root is None:
            return "is outside the workspace"
        name = target.removeprefix(self.scratch_prefix).partition("/")[0]
        is_scratch = len(name) == 24 and not name.strip("0123456789abcdef")
        for private in (*self.private_paths, *([self.scratch_prefix + name] if is_scratch else ())):
            if root in self.read_paths and is_within(root, private):
                continue
            # Case is ignored, because the file system may ignore it.
            if is_within(target.casefold(), private.casefold()) and len(private) >= len(root):
                return "can contain credentials"
            contains_private = is_within(private.casefold(), target.casefold())
            if is_recursive and contains_private and os.path.exists(private):
                return f"includes {private}, which can contain credentials. Search a subdirectory"
        return None

    def _list_skill_roots(self) -> list[str]:
        """The skill directories, and the targets of the symlinks that install a skill in one."""
        roots = []
        for directory in filter(os.path.exists, self.skill_paths):
            roots.append(directory := os.path.realpath(directory))
            if os.path.isdir(directory) and not is_within(directory, self.workspace):
                entries = (os.path.join(directory, name) for name in os.listdir(directory))
                roots += [
                    os.path.realpath(entry)
                    for entry in filter(os.path.islink, entries)
                    if os.path.isfile(os.path.join(entry, "SKILL.md"))
                ]
        return roots

    def _split_session_path(self, target: str) -> list[str]:
        """The components of `target` below the sessions directory: workspace, id and the rest."""
        if not is_within(target, self.sessions_directory):
            return []
        return target.removeprefix(self.sessions_directory).split("/")[1:]

    def _is_session_file(self, target: str) -> bool:
        match self._split_session_path(target):
            case [workspace, session_id, *_]:
                own = os.path.join(self.sessions_directory, workspace, self.session_id)
                return session_id == self.session_id or os.path.isdir(
                    os.path.join(own, "subagents", session_id)
                )
        return False

    def _is_plan_file(self, target: str) -> bool:
        return self._split_session_path(target)[1:] == [self.session_id, "plan.md"]


def is_within(path: str, *directories: str) -> bool:
    """Whether the normalized `path` is one of `directories`, or below one."""
    return any(f"{path}/".startswith(f"{directory.rstrip('/')}/") for directory in directories)


def _resolve_path(path: str) -> str:
    """Like `os.path.realpath`, but it raises where the CLI could reach another file."""
    resolved, pending, link_count, is_missing = "/", path.split("/")[::-1], 0, False
    while pending:
        name = pending.pop()
        if name == "..":
            if is_missing:  # A write would create the missing directory, wherever it is.
                raise ValueError("`..` follows a directory that does not exist")
            resolved = os.path.dirname(resolved)
        elif name not in ("", "."):
            entry = os.path.join(resolved, name)
            try:
                is_link = not is_missing and os.lstat(entry).st_mode & 0o170000 == 0o120000
            except FileNotFoundError, NotADirectoryError:
                is_link, is_missing = False, True
            if not is_link:
                resolved = entry
                continue
            if is_within(entry, "/proc"):
                raise ValueError("a symlink in /proc has a different target in each process")
            if (link_count := link_count + 1) > _MAX_SYMLINKS:
                raise ValueError("it has too many levels of symlinks")
            link_target = os.readlink(entry)
            resolved = "/" if link_target.startswith("/") else resolved
            pending += link_target.split("/")[::-1]
    return resolved


def _list_whitespace_variants(path: str) -> list[str]:
    """For a missing file, the CLI opens one whose name differs only in the kind of its spaces."""
    directory, name = os.path.split(os.path.normpath(path) if path.endswith(("/", "/.")) else path)
    words = name.split()
    if words == [name] or os.path.exists(path) or not os.path.isdir(directory):
        return []
    return [os.path.join(directory, e) for e in os.listdir(directory) if e.split() == words]
