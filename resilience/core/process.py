"""Background threads, and what a process must do when it forks or exits."""

import atexit
import logging
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

log = logging.getLogger("resilience")

_LINGER = 10.0
"""Seconds that a thread with nothing to do waits for more before it ends."""
_EXIT_PATIENCE = 10.0

_SERVERLESS = {
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "FUNCTION_TARGET": "Google Cloud Functions",
    "K_SERVICE": "Cloud Run",
    "FUNCTIONS_WORKER_RUNTIME": "Azure Functions",
    "VERCEL_REGION": "Vercel",
}


class Forkable(Protocol):
    def start_afresh(self) -> None:
        """Forget the locks, connections and queued work that belong to the parent process."""


_forkables: "weakref.WeakValueDictionary[int, Forkable]" = weakref.WeakValueDictionary()
_exit_jobs: list[Callable[[], None]] = []
_exit_hooked_in: set[int] = set()
_finished_in: set[int] = set()
_imported_in = os.getpid()
_exit_now = os._exit


def renew_after_fork(owner: Forkable) -> None:
    """Call `owner.start_afresh()` now, and again in every child that this process forks."""
    owner.start_afresh()
    _forkables[id(owner)] = owner


def _after_fork() -> None:
    for owner in list(_forkables.values()):
        owner.start_afresh()


def at_exit(job: Callable[[], None]) -> Callable[[], None]:
    """Run a job when this process ends, even as a forked child, which skips `atexit`."""
    _exit_jobs.append(job)
    return job


def _run_exit_jobs() -> None:
    _finished_in.add(os.getpid())
    for job in _exit_jobs:
        try:
            job()
        except Exception:
            log.exception("Finishing up at exit failed.")


def _hook_child_exit() -> None:
    # A child drops the finalizers that it inherits, so this is done on first use, not at fork.
    pid = os.getpid()
    if pid in _exit_hooked_in:
        return
    _exit_hooked_in.add(pid)
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(None, _run_exit_jobs, exitpriority=0)
    # The children of Celery, of RQ and of a plain fork leave by os._exit, which has no hook.
    if pid != _imported_in or not sys.modules.keys().isdisjoint(("billiard", "rq")):
        os._exit = _finish_then_exit


def _finish_then_exit(status: int) -> NoReturn:
    try:
        if os.getpid() in _exit_hooked_in:
            # On a thread, so that an exit is never held up by a lock that its caller holds.
            finishing = threading.Thread(target=_run_exit_jobs, daemon=True)
            finishing.start()
            finishing.join(_EXIT_PATIENCE)
    finally:
        _exit_now(status)


def serverless_host() -> str | None:
    """The host's name, if it freezes a process between requests and has no lasting disk."""
    return next((host for name, host in _SERVERLESS.items() if os.environ.get(name)), None)


def may_work_in_background() -> bool:
    """False where work that is left for later may never be done."""
    if _finished_in and os.getpid() in _finished_in:  # A later exit handler is making the call.
        return False
    # `with multiprocessing.Pool()` kills its workers as soon as their last result is in.
    process = sys.modules.get("multiprocessing.process")
    return process is None or "PoolWorker" not in process.current_process().name


class Worker:
    """Runs `step` on a thread of its own, for as long as it has work.

    `step` gives the seconds until it should run again, or None to wait for `wake`.
    """

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._name = f"resilience-{name}"
        self._step = step
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._stopping = False

    def wake(self) -> None:
        """Run a step now. Safe in a finalizer."""
        with self._lock:
            if self._thread is None:
                _hook_child_exit()
                # Made now, as gevent may have patched the module since the fork.
                self._signals = queue.SimpleQueue()
                self._stopping = False
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                try:
                    self._thread.start()
                except RuntimeError:  # as at exit, where the exit jobs do the work instead
                    self._thread = None
            self._signals.put(None)

    def stop(self, timeout: float) -> None:
        """End the thread after its current step. A later `wake` starts another."""
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            self._stopping = True
            self._signals.put(None)
            thread.join(timeout)

    def _run(self) -> None:
        delay: float | None = None
        while True:
            woken = False
            with suppress(queue.Empty):
                self._signals.get(timeout=_LINGER if delay is None else delay)
                woken = True
            if self._stopping or (delay is None and not woken):
                with self._lock:
                    if self._stopping or self._signals.empty():
                        self._thread = None
                        return
            try:
                delay = self._step()
            except Exception:
                log.exception("%s failed, and will try again.", self._name)
                delay = 1.0


atexit.register(_run_exit_jobs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
