"""Runs a function in several real processes at once."""

import multiprocessing
import time
import traceback


def run_in_processes(function, count, *args, method="fork", timeout=60):
    """Call `function(index, *args)` in `count` processes that start together; list the results.

    With "fork" the function may be a closure. With "spawn" it must be importable, and the
    arguments are pickled. A failure in any process fails the caller, with its traceback.
    """
    context = multiprocessing.get_context(method)
    barrier = context.Barrier(count)
    workers = []
    try:
        for index in range(count):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(sender, barrier, function, index, args))
            process.start()
            sender.close()
            workers.append((process, receiver))
        deadline = time.monotonic() + timeout
        return [_result(process, receiver, deadline) for process, receiver in workers]
    finally:
        for process, receiver in workers:
            process.kill()
            process.join()
            receiver.close()


def _work(sender, barrier, function, index, args):
    barrier.wait()
    try:
        sender.send((True, function(index, *args)))
    except BaseException:
        sender.send((False, traceback.format_exc()))


def _result(process, receiver, deadline):
    assert receiver.poll(max(0, deadline - time.monotonic())), f"{process.name} did not finish"
    try:
        succeeded, value = receiver.recv()
    except EOFError:
        process.join()
        raise AssertionError(f"{process.name} died with code {process.exitcode}") from None
    assert succeeded, f"{process.name} failed:\n{value}"
    # What it does on its way out, such as settling its last calls, is part of its work.
    process.join(max(0, deadline - time.monotonic()))
    assert process.exitcode == 0, f"{process.name} did not exit cleanly: {process.exitcode}"
    return value
