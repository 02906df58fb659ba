"""The private directory of a supervised process."""

import os
import tempfile


class ScratchDirectory:
    """The contents of a directory of mode 0700 that exists for as long as a `SupervisedProcess`.

    The `add_` methods only record an entry, in any order, and return its path. The process calls
    `create_entries`, and its supervisor removes the directory with all that was written there.
    """

    def __init__(self) -> None:
        self.path = os.path.join(tempfile.gettempdir(), f"grokstream-{os.urandom(12).hex()}")
        self.directories: list[str] = []
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}

    def add_directory(self, name: str) -> str:
        self.directories.append(path := os.path.join(self.path, name))
        return path

    def add_file(self, name: str, content: bytes) -> str:
        self.files[path := os.path.join(self.path, name)] = content
        return path

    def add_link(self, name: str, target: str) -> str:
        self.links[path := os.path.join(self.path, name)] = target
        return path

    def create_entries(self) -> None:
        """Create the directory and its entries. Links come last, so that none is followed."""
        os.mkdir(self.path, 0o700)
        parents = {os.path.dirname(path) for path in (*self.files, *self.links)}
        for path in {*self.directories, *parents} - {self.path}:
            os.makedirs(path, 0o700, exist_ok=True)
        for path, content in self.files.items():
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(content)
        for path, target in self.links.items():
            os.symlink(target, path)
