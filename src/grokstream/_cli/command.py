"""One run of the command, from its start to its saved files."""

import argparse
import contextlib
import itertools
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio
from msgspec.structs import replace

from grokstream import Error, Event, Grok, RunError, RunResult, Stream, Text, TextReset

from . import files
from .display import Display, format_usage, print_notice
from .stdin import Input, wait_for_late_data
lazy from .rich_display import RichDisplay

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LATE_DATA_MESSAGE = "Data arrived on stdin after the run had started. Use --stdin to wait for it."


class _CandidateObserver:
    """Shows the activity of one candidate of `--best-of`."""

    def __init__(self, display: Display, number: int) -> None:
        self._display = display
        self._label = f"[{number}] "

    def on_event(self, event: Event) -> None:
        if not isinstance(event, (Text, TextReset)):
            self._display.show_events([event], self._label)

    def on_result(self, result: RunResult[Any]) -> None:
        outcome = f"ended: {result.error.kind}" if result.error else "succeeded"
        self._display.show_activity(f"{self._label}The candidate {outcome}.")


class Command:
    """A signal stops the run, and its session and changes are still saved.

    Attributes:
        is_live: Whether stdout shows the text as it arrives, in place of the final answer.
        result: Set by `run`, unless it is stopped before the start or under `--best-of`.
    """

    def __init__(self, grok: Grok, arguments: argparse.Namespace) -> None:
        self.is_live = sys.stdout.isatty() and not arguments.json
        self.result: RunResult[Any] | None = None
        self._grok = grok
        self._arguments = arguments
        self._file = sys.stdout if self.is_live else sys.stderr
        self._shows_activity = self._file.isatty() or arguments.verbose
        self._stream: Stream[Any] | None = None
        self._failure: RunError | None = None
        self._stop_signal: int | None = None
        self._has_late_data = False

    async def run(self, run_input: Input) -> int:
        """Return the exit code."""
        options = await files.load_run_options(self._arguments)
        options["attachments"] = [*self._arguments.attach, *run_input.attachments]
        # A signal that the parent ignores, as `nohup` does, stays ignored.
        numbers = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        with anyio.open_signal_receiver(*numbers) as signals:
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._stop_on_signal, signals, group.cancel_scope)
                    if run_input.is_stdin_pending:
                        group.start_soon(self._stop_on_late_data, group.cancel_scope)
                    await self._run_prompt(run_input.prompt, options)
                    group.cancel_scope.cancel()
            except ExceptionGroup as faults:
                raise faults.exceptions[0] from None
            is_success = await self._conclude_run()
        return 128 + self._stop_signal if self._stop_signal else int(not is_success)

    async def _run_prompt(self, prompt: str, options: dict[str, Any]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._arguments.best_of is None:
                options |= {"activity": self._shows_activity, "merge_text": True}
                stream = self._grok.stream(prompt, **options)
                self._stream = await stack.enter_async_context(stream)
            display = self._create_display()  # Rich is imported while the CLI starts.
            stack.callback(display.close)
            try:
                if self._stream:
                    async for event in stream:
                        display.show_events([event, *stream.arrived()])
                    self.result = stream.result
                else:
                    self.result = await self._run_best_of(display, prompt, options)
            except RunError as error:
                self.result, self._failure = error.result, error
            if self.result.changes:
                display.show_diff(self.result.changes.patch)

    async def _run_best_of(self, display: Display, prompt: str, options: Any) -> RunResult[Any]:
        numbers = itertools.count(1)
        grok = self._grok.replace(observer=lambda *_: _CandidateObserver(display, next(numbers)))
        result: RunResult = await grok.run_best_of(prompt, self._arguments.best_of, **options)
        display.show_events([Text(result.answer)])
        return result

    def _create_display(self) -> Display:
        options = {"shows_text": self.is_live, "shows_activity": self._shows_activity}
        with contextlib.suppress(ModuleNotFoundError):  # The `cli` extra is optional.
            if self._file.isatty():
                return RichDisplay(self._file, **options)
        return Display(self._file, **options)

    async def _stop_on_signal(self, signals: AsyncIterator[int], scope: anyio.CancelScope) -> None:
        self._stop_signal = await anext(signals)
        await self._stop_run(scope)

    async def _stop_on_late_data(self, scope: anyio.CancelScope) -> None:
        self._has_late_data = await wait_for_late_data()
        if self._has_late_data:
            await self._stop_run(scope)

    async def _stop_run(self, scope: anyio.CancelScope) -> None:
        if self._stream:
            await self._stream.aclose()  # Unlike a cancellation, this waits for the changes.
        else:
            scope.cancel()

    async def _conclude_run(self) -> bool:
        """Save the files and report the outcome. Return whether everything succeeded."""
        if self._has_late_data:
            print_notice(f"Error: {_LATE_DATA_MESSAGE}")
            error = Error(_LATE_DATA_MESSAGE, "cancelled")
            self.result = self.result and replace(self.result, ok=False, error=error)
        if (result := self.result) is None:
            is_best_of = self._arguments.best_of is not None
            print_notice("Stopped." + " The changes of the candidates are discarded." * is_best_of)
            return False
        is_delivered = await files.deliver_changes(self._grok, result, self._arguments)
        is_saved = await files.save_session(self._grok, result, self._arguments.session)
        print_notice(format_usage(result))
        if self._stop_signal or self._has_late_data:
            print_notice("Stopped.")
        elif result.error:
            print_notice(f"Failed ({result.error.kind}): {self._failure}")
        return result.ok and is_delivered and is_saved
