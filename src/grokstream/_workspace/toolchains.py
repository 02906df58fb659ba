"""The read-only mounts that make the system's and the user's programs work in a sandbox."""

import glob
import os
import re

from .._process.policy import is_within
from .files import list_directory, read_small_file, resolve_links
from .mounts import Mount, MountTable

_SYSTEM_DIRECTORIES = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/gnu/store", "/sys/devices/system/cpu"),
)
# /etc also holds password hashes, private keys and registry tokens, so this is an allowlist.
_SYSTEM_CONFIGURATION = (
    *("alternatives", "ld.so.cache", "ld-musl-*", "passwd", "group", "nsswitch.conf", "hosts"),
    *("localtime", "timezone", "os-release", "debian_version", "services", "protocols"),
    *("mime.types", "fonts", "terminfo", "java*", "python3*", "maven/m2.conf", "maven/logging"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "resolv.conf"),
)
# Container images keep applications and tokens here.
_HIDDEN_SYSTEM_PATHS = ("/usr/src", "/usr/local/src", "/usr/etc/npmrc", "/usr/local/etc/npmrc")

_LIBRARIES = ("lib", "lib64", "libexec", "include")
# The parent of a `bin` directory can hold credentials (.condarc, credentials.toml, etc/npmrc), so
# it is never mounted whole. Each key identifies a kind of installation, and its value is what that
# kind needs besides `bin` and `_LIBRARIES`.
_INSTALLATIONS = {
    "pyvenv.cfg": ("pyvenv.cfg", "share"),
    "lib/py*/os.py": (),
    "lib/node_modules": (),
    "lib/ruby": (),
    "lib/rustlib": (),
    "lib/gcc": ("share", "*-linux-*"),
    "conda-meta": ("share", "ssl", "*-conda-linux-*"),
    "Cellar": ("Cellar", "opt", "share"),
    "shims": ("shims", "version", "versions/*", "installs/*/*", "plugins", "*env.d"),
    "pkg/tool": ("pkg", "src", "go.env", "VERSION"),
    "lib/jvm.cfg": ("conf", "jmods", "release"),
    "bin/rustup": ("registry", "../.rustup/toolchains", "../.rustup/settings.toml"),
    "../rustup/toolchains": ("../rustup/toolchains", "../rustup/settings.toml"),
}
_INTERPRETER_NAME = re.compile(r"(python|pypy)[\d.]*t?")


def _expand_pattern(directory: str, pattern: str) -> list[str]:
    return [os.path.join(directory, path) for path in glob.glob(pattern, root_dir=directory)]


class Toolchains:
    """Adds toolchains to a mount table. Nothing in `excluded_directories` is added."""

    def __init__(self, table: MountTable, excluded_directories: list[str]) -> None:
        self._table = table
        self._excluded_directories = excluded_directories
        self._visited_directories: set[str] = set()

    def add_system(self) -> None:
        for path in _SYSTEM_DIRECTORIES:
            if os.path.exists(resolved := os.path.realpath(path)):
                self._table.add_links(path)
                if not self._table.is_visible(resolved):
                    self._table.mounts[resolved] = Mount("--ro-bind", resolved)
        for pattern in _SYSTEM_CONFIGURATION:
            for path in _expand_pattern("/etc", pattern):
                self._table.expose_path(path)
        for path in _HIDDEN_SYSTEM_PATHS:
            self._table.hide_path(os.path.realpath(path))

    def add_search_directory(self, path: str) -> None:
        """Add an entry of PATH, the installation around it, and the targets of its links."""
        if is_within(os.path.realpath(path), *self._excluded_directories):
            return
        directory = self._table.expose_path(path)
        if directory is None or directory in self._visited_directories:
            return
        self._visited_directories.add(directory)
        for entry in list_directory(directory):
            if entry.is_symlink():
                # Most links stay in their directory, and resolving them all would be slow.
                if "/" in os.readlink(entry) and not is_within(directory, "/usr/bin", "/usr/sbin"):
                    self._add_program(entry.path)
            elif not entry.is_dir() and (entry.name.startswith(".") or not entry.is_file()):
                self._table.hide_path(entry.path)
        if not is_within(directory, *_SYSTEM_DIRECTORIES):
            self._add_installation(os.path.dirname(directory))

    def _add_program(self, path: str) -> None:
        """Add the file that a trusted link leads to, and its installation or npm package."""
        program = self._table.resolve_trusted(path)
        if not program or not os.path.isfile(program) or not os.access(program, os.X_OK):
            return
        if is_within(program, *self._excluded_directories):
            return
        directory = os.path.dirname(program)
        if "/node_modules/" in program:
            self._table.expose_path(program.partition("/node_modules/")[0] + "/node_modules")
        elif os.path.basename(directory) == "bin" and _list_parts(os.path.dirname(directory)):
            self.add_search_directory(directory)
        self._table.expose_path(path)

    def add_virtual_environment(self, path: str) -> None:
        """Add the base interpreter of a virtual environment that the agent may have written.

        Its link and pyvenv.cfg can name any path. Only a Python installation is accepted.
        """
        config = read_small_file(os.path.join(path, "pyvenv.cfg"))
        homes = re.findall(r"(?m)^home\s*=\s*(/[^\0]*?)\s*$", config)
        for directory in (os.path.join(path, "bin"), *homes[:1]):
            link = os.path.join(directory, "python3")
            interpreter = resolve_links(link)[0]
            prefix = os.path.dirname(os.path.dirname(interpreter))
            if (
                _INTERPRETER_NAME.fullmatch(os.path.basename(interpreter))
                and os.path.isfile(interpreter)
                and (libraries := _expand_pattern(prefix, "lib*/py*/os.py"))
            ):
                self._table.add_links(link)
                shared_libraries = _expand_pattern(prefix, "lib*/*.so*")
                parts = [*map(os.path.dirname, libraries), *shared_libraries]
                if not self._table.is_private(prefix):
                    parts = [os.path.join(prefix, name) for name in _LIBRARIES]
                for part in (interpreter, *parts):
                    self._table.expose_path(part)

    def _add_installation(self, prefix: str) -> None:
        if self._table.is_private(prefix):
            return
        for pattern in (*_LIBRARIES, *_list_parts(prefix)):
            for path in _expand_pattern(prefix, pattern):
                self._table.expose_path(path)


def _list_parts(prefix: str) -> list[str]:
    """Return the patterns of what the installation at `prefix` needs, or none if it is not one."""
    kinds = [parts for marker, parts in _INSTALLATIONS.items() if _expand_pattern(prefix, marker)]
    return ["bin", *(part for parts in kinds for part in parts)] if kinds else []
