"""Report each step: to metrics.json, to log.txt, and as a bar or plain lines."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from latentloom.runs.job import Job
from latentloom.system.json_files import add_record, keep_records
from latentloom.training.writers import Writer

WINDOW = 20
PLOTTED = (
    "loss",
    "lr",
    "step_time",
    "images_per_second",
    "grad_norm",
    "effective_lr",
    "epoch",
    "peak_memory_gib",
)


class StepMetrics(NamedTuple):
    iteration: int
    loss: float
    lr: float
    step_time: float
    data_time: float
    bad_samples: int
    skipped_updates: int
    grad_norm: float | None = None
    peak_memory_gib: float | None = None
    effective_lr: float | None = None


class Progress:
    def __init__(self, job: Job, screen: TextIO, writers: Sequence[Writer]) -> None:
        self._job, self._screen, self._writers = job, screen, writers
        self._images = job.plan.global_batch * job.settings.dataloader.train.rows_per_sample
        # The steps after the checkpoint are about to run again.
        earlier = keep_records(job.folder.metrics, lambda r: r["iteration"] < job.first_step)
        self._losses = deque((r["loss"] for r in earlier if r["loss"] is not None), WINDOW)
        self._times: deque[float] = deque(maxlen=WINDOW)
        self._bar: tqdm[Any] | None = None

    def record(self, step: StepMetrics) -> None:
        done, total = step.iteration + 1, self._job.plan.steps
        finite = math.isfinite(step.loss)
        if finite:
            self._losses.append(step.loss)
        self._times.append(step.step_time)
        # The lower median ignores the first step's compile time as soon as there is a second step.
        pace = statistics.median_low(self._times)
        record = {
            **step._asdict(),
            "loss": step.loss if finite else None,
            "grad_norm": step.grad_norm if math.isfinite(step.grad_norm or 0) else None,
            "epoch": self._job.timeline.epochs_after(done),
            "total_loss": statistics.median(self._losses) if self._losses else None,
            "time": pace,
            "eta_seconds": pace * (total - done),
            "images_per_second": self._images / step.step_time,
        }
        add_record(self._job.folder.metrics, record)
        for writer in self._writers:
            writer.numbers(done, {key: record[key] for key in PLOTTED if record[key] is not None})

        lr = step.lr if step.effective_lr is None else step.effective_lr
        status = (
            f"loss {step.loss:.4f}  lr {lr:.2e}  {self._images / pace:.3g} images/s  "
            f"{tqdm.format_interval(pace * (total - done))} left"
        )
        if self._screen.isatty():
            self._draw_bar(done, total, status)
        if done % self._job.settings.train.log_period == 0 or done == total:
            line = f"step {done}/{total}  {status}"
            self._job.folder.note(line)
            if not self._screen.isatty():
                print(line, file=self._screen, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw_bar(self, done: int, total: int, status: str) -> None:
        if self._bar is None:
            layout = "{n}/{total} |{bar}| {desc}"
            self._bar = tqdm(
                desc=status,
                total=total,
                initial=done,
                file=self._screen,
                bar_format=layout,
                miniters=1,
                dynamic_ncols=True,
            )
        self._bar.set_description_str(status, refresh=False)
        self._bar.update(done - self._bar.n)
