"""Text that the user adds to a running turn."""

import anyio

from ..._protocol.acp.messages import Notification

MAX_STEER_SIZE = 25_000
"""The CLI truncates a longer text."""


class Steering:
    """Keeps one turn running until the model has seen every added text.

    The CLI would answer a text that arrives after the last response in a turn of its own, which no
    run reports. The Stop hook therefore continues the turn in that case.
    """

    def __init__(self, session_id: str, prompt_id: str) -> None:
        self._session_id = session_id
        self._prompt_id = prompt_id
        self._started = anyio.Event()
        self._is_closed = False
        self._unconfirmed_count = 0
        self._is_text_buffered = False

    @property
    def has_unseen_text(self) -> bool:
        return self._is_text_buffered or self._unconfirmed_count > 0

    async def reserve_text(self) -> bool:
        """Wait for the turn to start. Return whether it can take a text, which must follow."""
        if not self._started.is_set():
            await self._started.wait()
        self._unconfirmed_count += not self._is_closed
        return not self._is_closed

    def handle_notification(self, method: str, notification: Notification) -> None:
        if notification.session_id != self._session_id:
            return
        if notification.running_prompt_id == self._prompt_id:
            self._started.set()
        elif method == "_x.ai/session/interjection":
            self._unconfirmed_count -= 1
            self._is_text_buffered = True
        elif notification.update and notification.update.update_type == "response_completed":
            self._is_text_buffered = False  # The CLI takes the text after each response.

    def close(self) -> None:
        self._is_closed = True
        self._started.set()
