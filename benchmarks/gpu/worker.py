"""A process that runs a measure step by step, and is replaced if one fails or takes too long.

A bad access leaves a CUDA context unusable, and only killing its process ends a kernel that hangs.
"""

from __future__ import annotations

import gc
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from .agreement import Disagreement

_HARMLESS = (Disagreement, NotImplementedError)  # the process is as good after these as before

Measure = Callable[[], Any]  # it can be pickled, and gives a generator


class Failure(Exception):
    """A step found nothing. The text says why, in a line."""

    def __init__(self, reason: str, trace: str = "") -> None:
        super().__init__(reason)
        self.trace = trace


def _serve(connection: Connection) -> None:
    """A request is a measure to begin, or "next", or "end". Each has one answer."""
    warnings.simplefilter("ignore")  # torch's would be printed between the rows
    while True:
        request = connection.recv()
        try:
            if callable(request):
                steps: Generator[Any] = request()
            elif request == "end":
                steps.close()
                gc.collect()
                gc.freeze()  # or each collection would go through all of torch
                torch.cuda.empty_cache()
            connection.send((None if request == "end" else next(steps), "", ""))
        except Exception as error:
            words = str(error).strip().partition("\n")[0][:160]
            trace = "" if isinstance(error, _HARMLESS) else traceback.format_exc()
            connection.send((None, f"{type(error).__name__}: {words}", trace))


class Worker:
    """Each `deadline` is a reading of `time.monotonic`."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def begin(self, measure: Measure, deadline: float) -> None:
        """Starts its first step, if there is time left, and does not wait."""
        if deadline <= time.monotonic():
            self.stop()
        elif not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        self._send(measure)

    def result(self, deadline: float) -> Any:
        """Of the step that is running."""
        try:
            if not self._process or not self._connection.poll(max(deadline - time.monotonic(), 0)):
                self.stop()
                raise Failure("out of time")
            value, reason, trace = self._connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise Failure("its process died") from None
        if trace:
            self.stop()
        if reason:
            raise Failure(reason, trace)
        return value

    def step(self, deadline: float) -> Any:
        self._send("next")
        return self.result(deadline)

    def end(self, deadline: float) -> None:
        """Gives the measure's memory back to the device."""
        self._send("end")
        with suppress(Failure):  # the process has ended, which does that too
            self.result(deadline)

    def _send(self, request: Measure | str) -> None:
        if self._process:
            with suppress(ConnectionError):  # `result` reports it
                self._connection.send(request)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join(10)  # a process can be stuck in the GPU's driver
            self._connection.close()
            self._process = None
