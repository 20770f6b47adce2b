"""The file that tells a router what to serve. The router reads it again whenever it changes."""

from pydantic import BaseModel, ConfigDict


class RouterSettings(BaseModel):
    # An older router may read a newer operator's file.
    model_config = ConfigDict(frozen=True, extra="ignore")

    model_name: str
    workers: tuple[str, ...]  # host:port; a name stands for every address that it resolves to
    ttft_target_s: float
    itl_target_s: float
    ttft_max_prompt_tokens: int | None = None
    idle_pools: tuple[str, ...] = ()  # those that may have no worker
