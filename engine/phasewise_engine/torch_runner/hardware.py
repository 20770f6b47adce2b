"""Chooses the device, the number format and the thread count."""

import ctypes
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from phasewise_wire.roles import StartupError

CPU_KV_TOKENS = 32_768
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_GPU_SHARE_KEPT_FREE = 0.03  # against fragments, and for what CUDA and NCCL take outside torch


def choose_device(asked: str, rank: int = 0, ranks: int = 1) -> torch.device:
    """It becomes this thread's device."""
    if asked == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device is cuda, but torch finds no CUDA device")
    if asked == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks > torch.cuda.device_count():
        raise StartupError(f"gpus is {ranks}, but torch finds only {torch.cuda.device_count()}")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def choose_dtype(asked: str, device: torch.device) -> torch.dtype:
    if asked != "auto":
        dtype: torch.dtype = getattr(torch, asked)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 is emulated and slower than float32."""
    return not cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})


@cache
def cpu_flags() -> frozenset[str]:
    with suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Every CPU that we may run on, but no more than the container's limit."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                return min(cpus, math.ceil(quota / period))
    return cpus


def keep_freed_memory() -> None:
    """Or glibc returns each KV message's memory to the kernel, which must zero it again for the next."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def finish_work(device: torch.device) -> None:
    """Wait for this thread's stream, and not for transfers."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def peak_bytes(work: Callable[[], object]) -> int:
    """The most GPU memory that `work` takes."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def spare_bytes(kept: int) -> int:
    """The GPU's free memory, less `kept` and a margin."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - kept - int(total * _GPU_SHARE_KEPT_FREE))
