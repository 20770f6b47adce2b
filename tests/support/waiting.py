"""Waiting for conditions. Each returns the condition's first true value."""

import asyncio
import time

import pytest


def until(condition, timeout=60, every=0.1, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"the condition did not hold within {timeout} s\n{explain()}")
        time.sleep(every)
    return value


async def eventually(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value
