"""The files in `storage`, a directory that all workers share. Payloads refer to them by name."""

import os
import re
from typing import Any, Literal

import anyio
import msgspec

type StrPath = str | os.PathLike[str]


def create_name(suffix: Literal["json", "groksession"]) -> str:
    return f"{os.urandom(16).hex()}.{suffix}"


def get_path(storage: StrPath, name: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{32}\.(json|groksession)", name):
        raise ValueError(f"{name!r} is not the name of a file that the activity stored")
    return os.path.join(storage, name)


async def read_json(storage: StrPath, name: str) -> Any:
    def read_file() -> Any:
        with open(get_path(storage, name), "rb") as file:
            return msgspec.json.decode(file.read())

    return await anyio.to_thread.run_sync(read_file)


async def write_json(storage: StrPath, value: object) -> str:
    """Return the new file's name. It is unknown until the file is complete, so no rename occurs."""
    name = create_name("json")

    def write_file() -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(get_path(storage, name), flags, 0o600), "wb") as file:
            file.write(msgspec.json.encode(value))
            file.flush()
            os.fsync(file.fileno())

    await anyio.to_thread.run_sync(write_file)
    return name
