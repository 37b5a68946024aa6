"""Messages and progress bars. Both go to stderr, which leaves stdout to results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

LOG_LINE_SECONDS = 30


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `update(done, note="")`. A log file gets a line now and then in place of the bar."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        redirect_stdout=False,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    logged = time.monotonic()

    def update(done: int, note: str = "") -> None:
        nonlocal logged
        bar.update(task, completed=done, note=note)
        if not console.is_terminal and time.monotonic() - logged > LOG_LINE_SECONDS:
            logged = time.monotonic()
            console.print(bar.get_renderable())

    with bar:
        yield update
