"""Keeps a few lines up to date at the foot of a terminal. Needs rich, from the `cli` extra."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text


@contextmanager
def live_panel(lines: Callable[[], list[str]]) -> Iterator[bool]:
    """Show `lines()` until the block ends. Yield whether the terminal is able to."""
    console = Console(file=sys.stderr)
    if not console.is_interactive:
        yield False
        return
    live = Live(
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        get_renderable=lambda: Text("\n".join(lines())),
    )
    live.start(refresh=True)
    try:
        yield True
    finally:
        with suppress(OSError):  # the terminal may have hung up
            live.stop()
