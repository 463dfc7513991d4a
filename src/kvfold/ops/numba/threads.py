"""Run a function on several threads at once, the caller's among them.

They are torch's own OpenMP threads, which spin after every operation and would take the cores from any others.
Numba's ignore torch's setting and, on some systems, abort the process when two callers meet.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

_BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def together(work: Callable[[], None], threads: int) -> None:
    if _parallel is None:  # this build of torch has other threads
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [pool.submit(work) for _ in range(threads - 1)]
            work()
        for other in others:
            other.result()
        return
    errors: list[BaseException] = []

    def body(_: object) -> None:
        try:
            work()
        except BaseException as error:  # it cannot cross the C frames, and Ctrl-C must not be lost
            errors.append(error)

    _parallel(_BODY(body), None, threads, 0)
    if errors:
        raise errors[0]
