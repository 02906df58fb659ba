"""Named locks that hold between threads and processes, and that a crash cannot leave behind."""

import os
import struct
import sys
import zlib
lazy import fcntl

# By number, because a Python that was built against an old C library lacks the names.
_F_OFD_GETLK, _F_OFD_SETLK = (36, 37) if sys.platform == "linux" else (92, 90)


class Locks:
    """Locks on single bytes of one shared, empty file. The hash of a name is its offset.

    They belong to the open file description, not to the process: they are held until every copy
    of the descriptor is closed, so a supervisor can hold them after the host has exited.
    """

    def __init__(self, path: str, mode: str = "ab") -> None:
        self._file = open(path, mode, buffering=0)  # noqa: SIM115 (closed by `close`)

    def fileno(self) -> int:
        return self._file.fileno()

    def acquire(self, name: str) -> bool:
        try:
            self._call_fcntl(_F_OFD_SETLK, fcntl.F_WRLCK, name)
        except BlockingIOError, PermissionError:
            return False
        return True

    def release(self, name: str) -> None:
        self._call_fcntl(_F_OFD_SETLK, fcntl.F_UNLCK, name)

    def held_elsewhere(self, name: str) -> bool:
        return self._call_fcntl(_F_OFD_GETLK, fcntl.F_WRLCK, name) != fcntl.F_UNLCK

    def close(self) -> None:
        self._file.close()

    def _call_fcntl(self, command: int, lock_type: int, name: str) -> int:
        """Pass a `struct flock` for the byte of `name`, and return its resulting `l_type`."""
        key = name.encode()
        offset = zlib.crc32(key) << 30 | zlib.crc32(key[::-1]) >> 2
        if sys.platform == "linux":
            layout, fields, type_index = "hhqqi4x", (lock_type, os.SEEK_SET, offset, 1, 0), 0
        else:
            layout, fields, type_index = "qqihh", (offset, 1, 0, lock_type, os.SEEK_SET), 3
        result = fcntl.fcntl(self._file, command, struct.pack(layout, *fields))
        return int(struct.unpack(layout, result)[type_index])
