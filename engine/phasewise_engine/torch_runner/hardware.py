"""Chooses the device, the number format and the thread count."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from phasewise_wire.roles import StartupError

_CPU_KV_TOKENS = 32_768
_GPU_SHARE_FOR_KV = 0.85  # of what the weights leave; the rest is for activations


def choose_device(asked: str) -> torch.device:
    if asked == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device is cuda, but torch finds no CUDA device")
    return torch.device("cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(asked: str, device: torch.device) -> torch.dtype:
    if asked != "auto":
        dtype: torch.dtype = getattr(torch, asked)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 is emulated and slower than float32."""
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Every CPU that we may run on, but no more than the container's limit."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                return min(cpus, math.ceil(quota / period))
    return cpus


def default_kv_tokens(device: torch.device, bytes_per_token: int) -> int:
    """Call this once the weights are loaded."""
    if device.type != "cuda":
        return _CPU_KV_TOKENS
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return int(free * _GPU_SHARE_FOR_KV) // bytes_per_token
