"""The display for a terminal, with the `cli` extra."""

import contextlib
from typing import Any, TextIO, override

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.text import Text
lazy from rich.syntax import Syntax

from .display import Display, remove_controls


class RichDisplay(Display):
    """The current message stays pending until it ends, so that a `TextReset` can replace it."""

    def __init__(self, file: TextIO, *, shows_text: bool, shows_activity: bool) -> None:
        super().__init__(file, shows_text=shows_text, shows_activity=shows_activity)
        self._console = Console(file=file)
        self._spinner = Spinner("line", style="dim")
        self._live = Live(self, console=self._console, transient=True, refresh_per_second=15)
        self._live.start()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Render the end of the pending text. Rich calls this in its refresh thread."""
        row_count = max(options.size.height - 2, 1)
        max_length = row_count * options.max_width
        tail = ""
        for part in reversed(self._pending_parts):
            if len(tail := part[-max_length:] + tail) >= max_length:
                break
        if tail := "\n".join(remove_controls(tail[-max_length:]).split("\n")[-row_count:]):
            yield from Text(tail).wrap(console, options.max_width)[-row_count:]
        yield self._spinner

    @override
    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self._live.stop()

    @override
    def _update_text(self) -> None:
        pass

    @override
    def _write(self, text: str, style: str = "none") -> None:
        # A `Segment` is written as it is. Rich would otherwise process each line of a long text.
        self._print(Segments([Segment(text, self._console.get_style(style))]))

    @override
    def _write_diff(self, diff: str) -> None:
        self._print(Syntax("", "diff", theme="ansi_dark").highlight(diff), end="")

    def _print(self, renderable: Any, **options: Any) -> None:
        with contextlib.suppress(OSError):
            self._console.print(renderable, soft_wrap=True, **options)
