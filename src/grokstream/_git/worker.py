"""The process that owns one `WorkingCopy`.

In a thread, the per-file work would compete with the host's event loop for the GIL, and could not
be cancelled. A request on stdin is a marshalled `(method, arguments)`: first `create_copy`, then
any method of the copy. A response is an 8-byte length and a marshalled `(error_message, value)`.
"""

import gc
import marshal
import sys

from .command import GitError
from .paths import format_path
from .working_copy import WorkingCopy


def main() -> None:
    gc.disable()  # a snapshot has many objects and no cycles
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = marshal.load(sys.stdin.buffer)
        try:
            if method == "create_copy":
                copy, value = WorkingCopy(*arguments), None
            else:
                value = getattr(copy, method)(*arguments)
            response = marshal.dumps((None, value))
        except (GitError, OSError) as error:
            response = marshal.dumps((format_path(str(error)), None))
        sys.stdout.buffer.writelines((len(response).to_bytes(8), response))
        sys.stdout.buffer.flush()
