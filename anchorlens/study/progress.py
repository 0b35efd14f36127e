"""How far a study has come: one bar in a terminal or a notebook, and plain lines in a log."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from threading import Event, RLock, Thread
from time import monotonic
from typing import Any, Self

import datasets
import huggingface_hub.utils as hub
from tqdm.auto import tqdm
from transformers.utils.logging import set_tqdm_hook

from anchorlens.study.time_left import TimeLeft, Work

_TITLES = {
    "first_answers": "Answering the first questions",
    "answers": "Answering the other questions",
    "probes": "Fitting the probes",
    "idk": 'Allowing "I don\'t know"',
    "p_true": "Asking if the answers are true",
    "random_knockout": "Knocking out random tokens",
    "answer_only": "Reading the answers alone",
    "token_patching": "Patching the questions' tokens",
    "saliency": "Measuring attention saliency",
    "window": "Knocking out windows of layers",
    "heads": "Knocking out each head",
    "controls": "Running the controls",
    "passage": "Knocking out the passages",
    "pathway_reweighting": "Training Pathway Reweighting",
    "detectors": "Comparing the detectors",
    "summary": "Summarising the results",
    "report": "Writing the tables and report",
}
# The titles are padded, so that the bar stays in place from one stage to the next.
_BAR = "{desc:<30} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
# One part of a stage can take an hour, so a thread keeps the display up to date.
_REDRAW_SECONDS = 1
# Often enough to show that a job is alive, and under 300 lines for a day.
_LOG_SECONDS = 300


class Progress:
    """Shows on stderr, inside a `with` block, which stage is running and how much time is left.

    Args:
        shown: Whether to show anything.
        paces: As for `TimeLeft`.
    """

    def __init__(self, shown: bool, paces: Mapping[str, float]) -> None:
        self._shown, self._time_left = shown, TimeLeft(paces)
        self._title, self._share = "", 0.0
        self._began = self._last_shown = monotonic()
        self._bar: tqdm | None = None
        self._lock, self._ended = RLock(), Event()
        self._ticker = Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if self._shown:
            if can_redraw():
                self._bar = tqdm(total=1, bar_format=_BAR, dynamic_ncols=True)
            self._ticker.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not self._shown:
            return
        self._ended.set()
        self._ticker.join()
        if error is None:
            self._show("Finished", 1, "")
        if self._bar is not None:
            self._bar.close()

    def expect(self, stages: Mapping[str, Work]) -> None:
        """Set or correct the work of stages that have not begun."""
        with self._lock:
            self._time_left.expect(stages)

    def begin(self, stage: str, work: Work) -> None:
        """Start a stage. One that has nothing to do is not shown."""
        with self._lock:
            self._time_left.expect({stage: work})
            self._time_left.begin(stage, monotonic())
            if self._shown and work.parts:
                self._title = _TITLES.get(stage, f"Experiment: {stage.replace('_', ' ')}")
                self._update()

    def finish_part(self) -> None:
        """Count the next part of the current stage as done."""
        with self._lock:
            self._time_left.finish_part(monotonic())

    def _tick(self) -> None:
        while not self._ended.wait(_REDRAW_SECONDS):
            with self._lock:
                due = self._bar is not None or monotonic() - self._last_shown >= _LOG_SECONDS
                if due and self._title:
                    self._update()

    def _update(self) -> None:
        now = monotonic()
        left, spent = self._time_left.seconds(now), now - self._began
        if left:
            # The bar waits when the estimate grows. It neither goes back nor rounds up to 100%.
            self._share = min(max(self._share, spent / (spent + left)), 0.99)
        self._show(self._title, self._share, describe_time_left(left))

    def _show(self, title: str, share: float, left: str) -> None:
        self._last_shown = monotonic()
        if self._bar is not None:
            self._bar.n, self._bar.desc = share, title
            self._bar.set_postfix_str(left)
        else:
            spent = timedelta(seconds=round(self._last_shown - self._began))
            state = f" ({share:.0%} of the study done, {left})" if left else ""
            print(f"[{spent}] {title}{state}", file=sys.stderr, flush=True)


def describe_time_left(seconds: float | None) -> str:
    """The time left in words, no more exact than the estimate is."""
    if seconds is None:
        return "time left not yet known"
    if seconds < 60:
        return "under a minute left"
    minutes = round(seconds / 60)
    if minutes < 60:
        return f"about {minutes} min left"
    return f"about {seconds / 3600:.1f} h left"


def can_redraw() -> bool:
    """Whether stderr is a terminal or a notebook's cell, and not a file or a pipe."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def without_library_bars(keep_downloads: bool) -> Iterator[None]:
    """Hide the bars of transformers, datasets and the hub, and restore their settings afterwards.

    Args:
        keep_downloads: Leave the bars of datasets and the hub, if stderr can redraw them.
    """

    def hidden(make_bar: Any, arguments: Any, options: dict[str, Any]) -> Any:
        return make_bar(*arguments, **options | {"disable": True})

    with ExitStack() as stack:
        stack.callback(set_tqdm_hook, set_tqdm_hook(hidden))
        if not (keep_downloads and can_redraw()):
            for library in (hub, datasets.utils):
                if not library.are_progress_bars_disabled():
                    library.disable_progress_bars()
                    stack.callback(library.enable_progress_bars)
        yield
