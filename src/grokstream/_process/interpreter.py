"""Finding a Python interpreter for the supervisor and for hooks, however the host is packaged."""

import functools
import os
import sys
lazy import shutil
lazy import subprocess

from .._types.errors import GrokError

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_PROBE_TIMEOUT = 10


def find_interpreter() -> str:
    """Return the absolute path of an interpreter of the host's Python version.

    Raises:
        GrokError: `sys.executable` is not an interpreter, and none was found.
    """
    return _find_interpreter(sys.executable or "", bool(getattr(sys, "frozen", False)))


def build_interpreter_environment() -> dict[str, str]:
    """Return the only variables that an interpreter may need: the dynamic loader's paths."""
    env = {name: value for name, value in os.environ.items() if name.endswith("LIBRARY_PATH")}
    if getattr(sys, "frozen", False):  # PyInstaller prepends its bundle, and saves the original
        return {name: os.environ[f"{name}_ORIG"] for name in env if f"{name}_ORIG" in os.environ}
    return env


@functools.cache
def _find_interpreter(executable: str, is_frozen: bool) -> str:
    # A frozen or embedding program is never run as a probe: it would start itself again.
    if not is_frozen and _has_interpreter_name(executable) and os.access(executable, os.X_OK):
        return os.path.abspath(executable)
    directories = [os.path.join(sys.base_exec_prefix, "bin"), *os.get_exec_path()]
    for name in (f"python{_VERSION}", "python3"):
        for directory in filter(os.path.isabs, directories):
            path = shutil.which(name, path=directory)
            if path and os.path.realpath(path) != executable and _matches_host_version(path):
                return path
    raise GrokError(
        f"grokstream needs a Python {_VERSION} interpreter to supervise the CLI, but "
        f"sys.executable ({executable!r}) is not one, and python{_VERSION} is not on PATH."
    )


def _has_interpreter_name(path: str) -> bool:
    names = os.path.basename(path), os.path.basename(os.path.realpath(path))
    return bool(path) and any(name.lower().startswith("python") for name in names)


def _matches_host_version(path: str) -> bool:
    try:
        output = subprocess.check_output(
            [path, "-I", "-S", "-c", "import sys; print(sys.implementation.cache_tag)"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=build_interpreter_environment(),
            timeout=_PROBE_TIMEOUT,
        )
    except OSError, subprocess.SubprocessError:
        return False
    return output.strip() == str(sys.implementation.cache_tag).encode()


def check_source_files(feature: str) -> None:
    """Raise `GrokError` unless another interpreter can import this package from its directory."""
    if not (__file__.endswith(".py") and os.path.isfile(__file__)):
        raise GrokError(
            f"{feature} needs grokstream's source files on disk, which this program's packaging "
            "does not provide."
        )
