"""The snapshot file: a ZIP archive with a manifest, and its checksum in its comment."""

import hashlib
import io
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import IO, NamedTuple

import msgspec

from .._types.errors import SessionError
from .store import is_id
from .transcript import HISTORY, SUMMARY, check_history

VERSION = 1
MAX_SIZE = 2**30
MAX_FILE_COUNT = 50_000

_FORMAT = "grokstream-snapshot"
_MANIFEST = "manifest.json"
_MAX_MANIFEST_SIZE = 32 * 2**20
_CHECKSUM_LENGTH = 64
_CHUNK_SIZE = 64 * 1024


class SourceFile(NamedTuple):
    path: str
    size: int
    mtime_ns: int


class Member(msgspec.Struct):
    size: int
    sha256: str


class _Header(msgspec.Struct):
    format: str
    version: int


class Manifest(_Header):
    session_id: str
    cwd: str
    files: dict[str, Member]


def check_size(file_count: int, size: int) -> None:
    if size > MAX_SIZE:
        raise SessionError(f"The session's size is {size} bytes, over the limit of 1 GiB")
    if file_count > MAX_FILE_COUNT:
        raise SessionError(
            f"The session has {file_count} files, over the limit of {MAX_FILE_COUNT}"
        )


def pack_files(session_id: str, cwd: str, files: Mapping[str, SourceFile]) -> bytes:
    """Return an archive of `files`, whose keys are the members' names."""
    buffer = io.BytesIO()
    members = {}
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, file in sorted(files.items()):
            with open(file.path, "rb") as source, archive.open(name, "w") as target:
                members[name] = _hash_file(source, target, file.size)
        with archive.open(_MANIFEST, "w") as target:
            target.write(msgspec.json.encode(Manifest(_FORMAT, VERSION, session_id, cwd, members)))
        archive.comment = bytes(_CHECKSUM_LENGTH)
    with buffer.getbuffer() as view:
        view[-_CHECKSUM_LENGTH:] = _calculate_checksum(view)
    return buffer.getvalue()


def open_archive(data: bytes) -> zipfile.ZipFile:
    return zipfile.ZipFile(io.BytesIO(data))


def open_lines(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a member with a buffer, without which reading lines is slow."""
    return io.BufferedReader(archive.open(name))  # type: ignore[type-var]


def read_manifest(archive: zipfile.ZipFile) -> Manifest:
    if _MANIFEST not in archive.namelist():
        raise SessionError(f"Not a snapshot: {_MANIFEST} is missing")
    if archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_SIZE:
        raise SessionError(f"The size of the snapshot's {_MANIFEST} is over the limit")
    with archive.open(_MANIFEST) as file:
        text = file.read(_MAX_MANIFEST_SIZE)
    header = msgspec.json.decode(text, type=_Header)
    if header.format != _FORMAT or header.version < 1:
        raise SessionError(f"Not a snapshot: its format is {header.format!r} {header.version}")
    if header.version > VERSION:
        raise SessionError(
            f"The snapshot has format version {header.version}, which is newer than this "
            "grokstream can read. Upgrade grokstream."
        )
    return msgspec.json.decode(text, type=Manifest)


def verify_archive(data: bytes) -> str:
    """Validate the whole archive, and return its session's id."""
    try:
        with open_archive(data) as archive:
            session_id = _verify_members(archive)
    except (
        *(zipfile.BadZipFile, zlib.error, msgspec.DecodeError, EOFError, OSError, ValueError),
        *(RuntimeError, OverflowError),  # zipfile raises these for unsupported features.
    ) as error:
        raise SessionError(
            f"The snapshot is truncated, altered or not a ZIP archive: {error}"
        ) from None
    # This comes last, because the other errors are more specific.
    if _calculate_checksum(memoryview(data)) != data[-_CHECKSUM_LENGTH:]:
        raise SessionError("The snapshot was altered: its checksum does not match its bytes")
    return session_id


def _verify_members(archive: zipfile.ZipFile) -> str:
    members = archive.infolist()
    check_size(len(members) - 1, sum(i.file_size for i in members if i.filename != _MANIFEST))
    for info in members:
        name = info.filename
        if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG):
            raise SessionError(f"The snapshot's member {name} is a link, or not a plain file")
        if {"", ".", ".."}.intersection(name.split("/")):
            raise SessionError(f"The snapshot's member {name} has a path that leaves its directory")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise SessionError(f"The snapshot was altered: {name} has an unknown compression")
    manifest = read_manifest(archive)
    present, declared = Counter(archive.namelist()), Counter([_MANIFEST, *manifest.files])
    session_ids = {manifest.session_id, *(name.partition("/")[0] for name in manifest.files)}
    required = Counter(f"{s}/{name}" for s in session_ids for name in (SUMMARY, HISTORY))
    if extra := present - declared:
        raise SessionError(f"The snapshot has an extra member: {min(extra)}")
    if not all(map(is_id, session_ids)):
        raise SessionError("The snapshot has a path outside the directories of its sessions")
    if missing := (declared | required) - present:
        raise SessionError(f"The snapshot is missing its member {min(missing)}")
    for name, member in manifest.files.items():
        with archive.open(name) as file:
            if _hash_file(file) != member:
                raise SessionError(f"The snapshot was altered: {name} does not match its checksum")
    for session_id in session_ids:
        with open_lines(archive, f"{session_id}/{HISTORY}") as lines:
            check_history(archive.read(f"{session_id}/{SUMMARY}"), lines)
    return manifest.session_id


def _hash_file(
    source: IO[bytes], target: IO[bytes] | None = None, max_size: int = MAX_SIZE
) -> Member:
    """Hash up to `max_size` bytes of `source`, and copy them to `target`."""
    digest, size = hashlib.sha256(), 0
    while chunk := source.read(min(_CHUNK_SIZE, max_size - size)):
        digest.update(chunk)
        size += len(chunk)
        if target:
            target.write(chunk)
    return Member(size, digest.hexdigest())


def _calculate_checksum(data: memoryview) -> bytes:
    return hashlib.sha256(data[:-_CHECKSUM_LENGTH]).hexdigest().encode()
