"""The lifetime of the user's callbacks in one session."""

import contextvars
from collections.abc import Awaitable, Callable

import anyio

from ..._protocol.acp.requests import HOOK_TIMEOUT

HOOK_CALLBACK_TIMEOUT = HOOK_TIMEOUT - 60
"""Seconds for which a callback may delay the response to a hook."""


class CallbackScope:
    """Cancels the callbacks when their turn stops, and refuses more until the next turn.

    Attributes:
        context: The context variables of the call that started the latest turn.
    """

    def __init__(self) -> None:
        self.context = contextvars.Context()
        self._cancel_scopes: set[anyio.CancelScope] = set()
        self._is_open = False

    @property
    def is_active(self) -> bool:
        return bool(self._cancel_scopes)

    def open(self) -> None:
        self.context, self._is_open = contextvars.copy_context(), True

    def cancel(self) -> None:
        self._is_open = False
        for scope in self._cancel_scopes:
            scope.cancel()

    async def run[*Args, T](
        self, function: Callable[[*Args], Awaitable[T]], *args: *Args
    ) -> T | None:
        """Return the result of `function`, or `None` if it is cancelled or refused."""
        if self._is_open:
            with anyio.CancelScope() as scope:
                self._cancel_scopes.add(scope)
                try:
                    return await function(*args)
                finally:
                    self._cancel_scopes.remove(scope)
        return None
