"""A recorded stream, played by a real child process."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from grokstream import Grok

from ._isolation import IsolatedGrok


class Replay:
    """Replaces the CLI: for any prompt, it prints a saved stream and exits.

    ```python
    with Replay("fixtures/answer.jsonl") as replay:
        result = await replay.grok().run("Anything")
    ```

    Args:
        stream: The path of a saved stream, or its bytes, or its lines.
        stderr: The text to write to stderr.
        exit_code: The exit code of the process.
    """

    def __init__(
        self,
        stream: str | os.PathLike[str] | bytes | Iterable[str],
        *,
        stderr: str = "",
        exit_code: int = 0,
    ) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="grokstream-kit-")
        root = self._root = Path(self._directory.name)
        try:
            _write_stream(stream, root / "stdout")
            (root / "stderr").write_text(stderr, "utf-8")
            cat = shlex.quote(shutil.which("cat") or "cat")
            stdout_path, stderr_path = (
                shlex.quote(str(root / name)) for name in ("stdout", "stderr")
            )
            print_stderr = f"{cat} {stderr_path} >&2\n" if stderr else ""
            script = f"#!/bin/sh\n{cat} {stdout_path}\n{print_stderr}exit {exit_code:d}\n"
            (root / "grok").write_text(script)
            (root / "grok").chmod(0o700)
        except BaseException:
            self.close()
            raise

    def grok(self, **settings: Any) -> Grok:
        """A `Grok` whose every run plays the stream."""
        base_env = {"HOME": str(self._root), "GROK_HOME": str(self._root)}
        defaults: dict[str, Any] = {"executable": self._root / "grok", "inherit_env": False}
        # Reads then need no hook, so `allow_managed_hooks_only` in /etc/grok cannot select ACP.
        defaults["read_paths"] = ["/"]
        return IsolatedGrok(base_env=base_env, **defaults | settings)

    def close(self) -> None:
        """Remove the temporary directory."""
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _write_stream(stream: str | os.PathLike[str] | bytes | Iterable[str], path: Path) -> None:
    with path.open("w+b") as file:
        if isinstance(stream, (str, os.PathLike)):
            with open(stream, "rb") as source:
                shutil.copyfileobj(source, file)
        elif isinstance(stream, bytes):
            file.write(stream)
        else:
            file.writelines(line.removesuffix("\n").encode() + b"\n" for line in stream)
        file.seek(0)
        if b"\0" in file.read(4):
            raise ValueError("The saved stream is in UTF-16 or is not text. Save it as UTF-8.")
