"""What a command in the sandbox can see and change: its mounts and its environment."""

import os
import re
import tempfile
from collections.abc import Sequence

from .._process.context import ExecutionContext
from .._process.interpreter import find_interpreter
from .._process.paths import expand_path, list_private_paths, list_protected_paths
from .._process.policy import PROTECTED_NAMES, is_within
from .._types.errors import GrokError
from .._types.settings import Bubblewrap, StrPath
from .files import iterate_parents, read_small_file, resolve_links
from .mounts import Mount, MountTable
from .protection import Protection, scan_directory
from .repository import find_repository_root, mount_copy, mount_repository
from .toolchains import Toolchains

_INIT_PATH = "/run/grokstream/init.py"
_INHERITED_VARIABLE = re.compile(
    r"LANG|LANGUAGE|LC_[A-Z]+|TZ|USER|LOGNAME|PYTHONDONTWRITEBYTECODE"
    r"|(PY|RB|NOD)ENV_(ROOT|VERSION)|(JAVA|CARGO|RUSTUP)_HOME|RUSTUP_TOOLCHAIN|GOROOT|CONDA_PREFIX"
)
_ENVIRONMENT_NAMES = (".venv", "venv")


def list_untrusted_roots(context: ExecutionContext) -> list[str]:
    """Return the directories whose content the repository or the agent controls."""
    executor = context.settings.executor
    write_paths = executor.write_paths if isinstance(executor, Bubblewrap) else ()
    roots = [context.copy.root, context.copy.origin] if context.copy else [context.cwd]
    return [*roots, *(os.path.realpath(expand_path(context, path)) for path in write_paths)]


class SandboxLayout:
    """The layout for the workspace as it is now. Creating one does blocking I/O.

    Args:
        log_directory: A directory of command output to mount read-only.
        has_overlay: Whether bwrap can mount an overlay file system.
    """

    def __init__(
        self,
        context: ExecutionContext,
        settings: Bubblewrap,
        log_directory: str | None,
        *,
        has_overlay: bool,
    ) -> None:
        self._context = context
        home = os.path.realpath(context.user_home)
        private_paths = list_private_paths(context)
        if context.cwd in private_paths:
            raise GrokError(f"`cwd` can contain credentials, so commands cannot use {context.cwd}")
        other_paths = map(os.path.realpath, (os.path.expanduser("~"), tempfile.gettempdir()))
        private_directories = [home, *private_paths, *other_paths, "/run"]
        self._table = table = MountTable(list_untrusted_roots(context), private_directories)
        table.mounts = {"/proc": Mount("--proc"), "/dev": Mount("--dev")}
        table.mounts |= dict.fromkeys(("/tmp", "/var/tmp", "/run", home), Mount("--tmpfs"))
        table.mounts[_INIT_PATH] = Mount(
            "--ro-bind", os.path.join(os.path.dirname(__file__), "sandbox_init.py")
        )

        self._interpreter = os.path.realpath(find_interpreter())
        search_path = [*filter(os.path.isabs, os.get_exec_path(context.env))]
        toolchains = Toolchains(table, private_paths)
        toolchains.add_system()
        toolchains.add_virtual_environment(os.path.dirname(os.path.dirname(self._interpreter)))
        table.expose_path(self._interpreter)
        for directory in search_path:
            toolchains.add_search_directory(directory)

        read_paths = self._mount_setting("read_paths", context.settings.read_paths, "--ro-bind")
        write_paths = self._mount_setting("executor.write_paths", settings.write_paths, "--bind")
        self._setup_script = ""
        if copy := context.copy:
            root: str | None = copy.root
            mount_copy(table, copy, context.cwd, has_overlay=has_overlay)
        else:
            table.mounts[context.cwd] = Mount("--bind", context.cwd)
            if root := find_repository_root(table, context.cwd):
                self._setup_script = mount_repository(table, root, context.cwd)
        environment = self._mount_dependencies(toolchains, root or context.cwd, search_path)

        self.protection = Protection(table, [context.cwd, *write_paths])
        self._protect_workspace([*read_paths, *write_paths])
        for path in (path for path in private_paths if path not in read_paths):
            self.protection.pin_parents(path)
            table.hide_path(path)
        if log_directory:
            table.add_links(log_directory)
            table.mounts[os.path.realpath(log_directory)] = Mount("--ro-bind", log_directory)
        # The private home has the user's path, where version managers look for their files.
        if table.is_visible(home) or home == "/":
            table.mounts[home := "/run/grokstream/home"] = Mount("--tmpfs")

        inherited_names = filter(_INHERITED_VARIABLE.fullmatch, context.env)
        self.env = {
            **{name: context.env[name] for name in inherited_names},
            "PATH": os.pathsep.join([os.path.join(environment, "bin"), *search_path]),
            "HOME": home,
            "PWD": context.cwd,
            "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",  # `.git` can be on another mount than `cwd`.
        }

    def build_arguments(self) -> list[str]:
        """Return bwrap's mount options, and the command that starts the sandbox's process 1."""
        arguments = [*self._table.build_arguments(), "--chdir", "/", "--"]
        if self._setup_script:
            script = f'({self._setup_script}) </dev/null >/dev/null 2>&1; exec "$@"'
            arguments += ["/bin/sh", "-c", script, "sh"]
        expected_inodes = [
            f"{inode}:{path}"
            for path, inode in self.protection.inodes.items()
            if self._table.mounts[path].source not in (None, os.devnull)
        ]
        return [*arguments, self._interpreter, "-I", "-S", _INIT_PATH, *expected_inodes]

    def _mount_setting(self, name: str, paths: Sequence[StrPath], option: str) -> list[str]:
        mounted_paths = []
        for path in (expand_path(self._context, path) for path in paths):
            resolved, links = resolve_links(path)
            copy = self._context.copy
            if is_within(resolved, copy.origin if copy else self._context.cwd):
                continue
            if any(is_within(link, *self._table.untrusted_roots) for link in links):
                raise GrokError(
                    f"`{name}` has {path}, which goes through a link that commands can change. "
                    "Name the link's target."
                )
            if os.path.exists(resolved):
                self._table.add_links(path)
                self._table.mounts[resolved] = Mount(option, resolved)
                mounted_paths.append(resolved)
            elif option == "--bind":
                raise GrokError(f"`{name}` has a path that does not exist: {path}")
        return mounted_paths

    def _mount_dependencies(self, toolchains: Toolchains, root: str, search_path: list[str]) -> str:
        """Mount what the workspace has installed, up to `root`. Return its virtual environment."""
        cwd = self._context.cwd
        environments = []
        for directory in (cwd, *iterate_parents(cwd)):
            if not is_within(directory, root):
                break
            for name in (*_ENVIRONMENT_NAMES, "node_modules"):
                relative_path = os.path.relpath(os.path.join(directory, name), cwd)
                path = os.path.normpath(expand_path(self._context, relative_path))
                is_environment = os.path.isfile(os.path.join(path, "pyvenv.cfg"))
                if os.path.islink(path):
                    continue
                if is_environment:
                    environments.append(path)
                if is_environment or name == "node_modules":
                    self._table.expose_path(path)
        activated = [os.path.dirname(directory) for directory in search_path]
        activated = [path for path in activated if is_within(path, *self._table.untrusted_roots)]
        for path in dict.fromkeys([*environments, *activated]):
            toolchains.add_virtual_environment(path)
        # Without one, a command may still create `.venv`.
        return environments[0] if environments else os.path.join(cwd, _ENVIRONMENT_NAMES[0])

    def _protect_workspace(self, other_roots: list[str]) -> None:
        context = self._context
        paths = [os.path.join(context.cwd, name) for name in sorted(PROTECTED_NAMES)]
        paths += list_protected_paths(context)
        # With `HEAD`, git would treat the workspace as a bare repository and read its `config`.
        if not os.path.isdir(os.path.join(context.cwd, ".git")):
            paths.append(os.path.join(context.cwd, "HEAD"))
        # Git reads the `.git` of a submodule, even of one that was not checked out before.
        if submodules := read_small_file(path := os.path.join(context.cwd, ".gitmodules")):
            names = re.findall(r"(?m)^\s*path\s*=\s*([^\0]+?)\s*$", submodules)
            paths += [path, *(os.path.join(context.cwd, name, ".git") for name in names)]
        for path in paths:
            self.protection.protect_path(path)
        for root in (context.cwd, *other_roots):
            for entry in scan_directory(root):
                if entry.is_symlink():
                    continue
                if not (entry.is_dir() or entry.is_file()):
                    self._table.hide_path(entry.path)  # A socket works on a read-only mount too.
                elif root == context.cwd and entry.name.lower() in PROTECTED_NAMES:
                    self.protection.protect_path(entry.path)
