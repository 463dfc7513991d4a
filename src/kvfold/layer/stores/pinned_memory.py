"""Allocate pinned host memory, and show it to PyTorch as a tensor of the GPU that reads it.

Every kernel and copy then takes it as it takes any other, in the stream's order. It comes from the driver, because
PyTorch's pinned allocator rounds a size up to a power of two and never gives memory back.
"""

import ctypes
import math
import sys
import weakref
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ...errors import CacheError

# The driver's flags for memory that every GPU has in its address space.
PORTABLE_AND_MAPPED = 3
RELAXED_CAPTURE_MODE = 2
# Pinned memory cannot be swapped, so the system must be left some.
MOST_OF_FREE = 0.9
_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def require_gpu(device: torch.device) -> None:
    if device.type != "meta" and (device.type != "cuda" or torch.version.hip):
        raise CacheError(f"Offloading needs an NVIDIA GPU, not {device}. Leave it out: sparse works alone.")


def require_free(nbytes: int) -> None:
    """Refuse more than the host can spare, since asking for it might end the process instead of failing."""
    if nbytes > (spare := spare_bytes()):
        raise CacheError(_too_much(nbytes, f"the host can spare {max(spare, 0):,.0f}"))


def spare_bytes() -> float:
    """Return the bytes that the system, and each cgroup above this process, can spare; infinity if none tells."""
    free = _numbers(_PROC / "meminfo").get("MemAvailable:", math.inf) * 1024
    for controller, limit, used, cached in (
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        own = _own_group(controller)
        for group in (_GROUPS / controller / x for x in (own, *own.parents)):
            most, taken = (_numbers(group / name).get("") for name in (limit, used))
            if most is not None and taken is not None:
                free = min(free, most - taken + _numbers(group / "memory.stat").get(cached, 0))
    return free * MOST_OF_FREE


def empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Allocate a uint8 tensor. The memory is freed with the last view of it."""
    with torch.inference_mode(False):
        if device.type == "meta":
            return torch.empty(shape, dtype=torch.uint8, device=device)
        require_free(math.prod(shape))
        with torch.cuda.device(device):
            return torch.as_tensor(_Allocation(shape, device), device=device)


def ignore_captures() -> None:
    """Let this thread allocate and wait while another captures a CUDA graph. By default that spoils the capture."""
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED_CAPTURE_MODE)))


class _Allocation:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        torch.cuda.current_stream().query()  # the driver needs this thread to have a context
        address, nbytes = ctypes.c_void_p(), math.prod(shape)
        if code := _driver().cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(nbytes), PORTABLE_AND_MAPPED):
            raise CacheError(_too_much(nbytes, f"the driver refuses it with error {code}"))
        weakref.finalize(self, _free, address, device).atexit = False
        self.__cuda_array_interface__ = {"shape": shape, "typestr": "|u1", "data": (address.value, False), "version": 2}


def _free(address: ctypes.c_void_p, device: torch.device) -> None:
    with torch.cuda.device(device):
        _unfreed.append(address)
        if not torch.cuda.is_current_stream_capturing():  # a wait would spoil the capture, so it is left to the next
            torch.cuda.synchronize()
            while _unfreed:
                _driver().cuMemFreeHost(_unfreed.pop())


_unfreed: list[ctypes.c_void_p] = []


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _own_group(controller: str) -> Path:
    """Return this process's cgroup, relative to the root. That of version 2 has no controller."""
    entries = (line.split(":", 2) for line in _lines(_PROC / "self" / "cgroup"))
    return Path(next((path for _, names, path in entries if controller in names.split(",")), "").lstrip("/"))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _numbers(path: Path) -> dict[str, int]:
    """Parse a file whose lines are a name and a number. A number alone has the name ""."""
    lines = [line.split() for line in _lines(path)]
    pairs = (words[:2] if len(words) > 1 else ["", *words] for words in lines if words)
    return {name: int(number) for name, number in pairs if number.isdigit()}


def _too_much(nbytes: int, cause: str) -> str:
    return f"Offloading needs {nbytes:,} more bytes of pinned memory, and {cause}. Use fewer tokens, or fewer bits."
