"""Runs models and arms side by side, one on each core, each as soon as its models are there."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from typing import Any, Literal, NamedTuple

from opd_jax import compiling
from opd_jax.studies.lab import arms, models, site, trials

# What a worker never leaves.
_FOR_LIFE = contextlib.ExitStack()


class LabJob(NamedTuple):
    kind: Literal["model", "arm"]
    name: str

    @property
    def needs(self) -> set["LabJob"]:
        subject = arms.MODELS[self.name] if self.kind == "model" else arms.ARMS[self.name]
        return {LabJob("model", name) for name in subject.needs}

    def is_done(self, lab: site.Site) -> bool:
        return (lab.model if self.kind == "model" else lab.result)(self.name).exists()


def cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def jobs_left(lab: site.Site, names: Collection[str]) -> list[LabJob]:
    wanted = {job for name in names if not (job := LabJob("arm", name)).is_done(lab)}
    while more := {need for job in wanted for need in job.needs} - wanted:
        wanted |= more
    in_order = [LabJob("model", name) for name in arms.MODELS]
    in_order += [LabJob("arm", name) for name in arms.ARMS]
    return [job for job in in_order if job in wanted and not job.is_done(lab)]


def run(
    lab: site.Site, names: Collection[str], workers: int, announce: Callable[[str], None]
) -> None:
    waiting, running = jobs_left(lab, names), dict[futures.Future[float], LabJob]()
    total, context = len(waiting), multiprocessing.get_context("spawn")
    free_cores = context.SimpleQueue()
    for core in cores()[:workers]:
        free_cores.put(core)
    others = set(multiprocessing.active_children())
    with futures.ProcessPoolExecutor(workers, context, _start_worker, (free_cores,)) as pool:
        try:
            while waiting or running:
                unfinished = {*waiting, *running.values()}
                ready = [job for job in waiting if not job.needs & unfinished]
                for job in ready[: workers - len(running)]:
                    waiting.remove(job)
                    running[pool.submit(_work, lab, job)] = job
                for ended in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    job, seconds = running.pop(ended), ended.result()
                    done = total - len(waiting) - len(running)
                    announce(f"{done}/{total}: {job.kind} {job.name}, {seconds:.0f} s")
        except BaseException:
            # A run resumes after a kill, and the pool would wait for it to finish.
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _start_worker(free_cores: Any) -> None:
    """Programs this small run fastest on one core each, even beside an accelerator."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {free_cores.get()})
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Arms share the programs that score them, and models those that train them.
    _FOR_LIFE.enter_context(compiling.keeping_programs())
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work(lab: site.Site, job: LabJob) -> float:
    started, log = time.perf_counter(), lab.folder / "logs" / f"{job.kind}-{job.name}.txt"
    log.parent.mkdir(exist_ok=True)
    with (
        log.open("a", buffering=1) as file,
        contextlib.redirect_stderr(file),
        contextlib.redirect_stdout(sys.stderr),
    ):
        if job.kind == "model":
            models.train(lab, job.name, arms.MODELS[job.name])
        else:
            trials.run(lab, job.name)
    return time.perf_counter() - started
