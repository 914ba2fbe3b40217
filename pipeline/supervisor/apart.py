"""Runs a function in a short-lived fork. Python keeps most of the memory that it has freed, and this way none stays."""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from typing import BinaryIO, NoReturn, TypeVar

from pipeline.model.errors import UserError
from pipeline.runtime.tasks import paused_collector
from pipeline.supervisor.bootstrap import die_with

T = TypeVar("T")


def run_apart(what: str, work: Callable[[], T]) -> T:
    """Only for a process with one thread. What `work` changes, and does not return, is lost."""
    parent = os.getpid()
    with os.fdopen(os.memfd_create("ringway-result"), "w+b") as result, paused_collector():
        if not (pid := os.fork()):
            _work_and_exit(parent, work, result)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            raise UserError(
                f"{what} was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"{what} failed"
            )
        result.seek(0)
        outcome: T | UserError = pickle.load(result)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def _work_and_exit(parent: int, work: Callable[[], object], result: BinaryIO) -> NoReturn:
    code = 1
    try:
        die_with(parent)
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = UserError(str(error))
        pickle.dump(outcome, result, pickle.HIGHEST_PROTOCOL)
        result.flush()
        sys.stdout.flush()
        code = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(code)  # never back into the caller's code
