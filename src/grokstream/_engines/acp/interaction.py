"""Answers what the agent asks of the user: questions, plans, and whether it may stop."""

import logging
from collections.abc import Callable

import anyio
import msgspec

from ..._protocol.framing import Json
from ..._types.events import Error, Question
from ..._types.settings import Settings
from ..callbacks import invoke_callback
from . import callback_scope

MAX_CONTINUATION_COUNT = 5
"""How often `hooks.stop` may continue one turn. The CLI ignores the hook after 8."""

_log = logging.getLogger("grokstream")


class _Option(msgspec.Struct):
    label: str


class _Question(msgspec.Struct, rename="camel"):
    question: str
    options: list[_Option] = []
    multi_select: bool | None = None


async def answer_questions(settings: Settings, params: Json) -> Json:
    if settings.on_question is None:
        return {"outcome": "cancelled"}  # The CLI tells the model that nobody can answer.
    answers = {}
    for item in msgspec.convert(params.get("questions"), list[_Question]):
        labels = tuple(option.label for option in item.options)
        try:
            question = Question(item.question, labels, bool(item.multi_select))
            answer = await invoke_callback(settings.on_question, question)
            answer = [answer] if isinstance(answer, str) else answer
            answers[item.question] = msgspec.convert(answer, list[str])
        except Exception:
            _log.exception("`on_question` failed, so the question is not answered")
            return {"outcome": "cancelled"}
    return {"outcome": "accepted", "answers": answers}


async def review_plan(settings: Settings, params: Json) -> Json:
    decision: object = True
    if settings.approve_plan is not None:
        try:
            decision = await invoke_callback(settings.approve_plan, params.get("planContent") or "")
        except Exception:
            _log.exception("`approve_plan` raised, so the plan is rejected")
            decision = False
    if feedback := parse_denial(decision):
        return {"outcome": "cancelled", "feedback": feedback}
    return {"outcome": "approved"}


def parse_denial(decision: object, default_reason: str = "The user said no.") -> str | None:
    """Return `None` if a callback's `decision` is `True`, and otherwise the reason for denial."""
    if decision is True:
        return None
    return decision if isinstance(decision, str) and decision.strip() else default_reason


class StopHook:
    """Calls `hooks.stop` for one turn. If that fails, so does the turn."""

    def __init__(self, settings: Settings, fail_turn: Callable[[Error], None]) -> None:
        self._callback = settings.hooks.stop
        self._fail_turn = fail_turn
        self._continuation_count = 0

    async def get_instruction(self, params: Json) -> str | None:
        """Return the text with which the agent continues, or `None` if it may stop."""
        if self._callback is None:
            return None
        try:
            with anyio.fail_after(callback_scope.HOOK_CALLBACK_TIMEOUT):
                text = await invoke_callback(
                    self._callback, params.get("lastAssistantMessage") or ""
                )
            text = msgspec.convert(text, str | None)
        except Exception as fault:
            _log.exception("`hooks.stop` failed, so the run fails")
            self._fail_turn(Error(f"`hooks.stop` failed: {fault!r}"))
            return None
        self._continuation_count += bool(text)
        if self._continuation_count > MAX_CONTINUATION_COUNT:
            message = f"`hooks.stop` rejected {self._continuation_count} answers. The last: {text}"
            self._fail_turn(Error(message, "max_turns"))
            return None
        return str(text) if text else None
