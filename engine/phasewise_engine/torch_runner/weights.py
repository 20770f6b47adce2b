"""Loads safetensors into the matrices that the model multiplies by."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from phasewise_engine.checkpoint import weight_files
from phasewise_engine.torch_runner.hardware import cpu_has_bfloat16
from phasewise_wire.roles import StartupError


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # oneDNN would otherwise rearrange the matrix on every call, which is a third of a decode step.
        self._packed = (
            weight.is_cpu
            and weight.dtype == torch.bfloat16
            and cpu_has_bfloat16()
            and torch.backends.mkldnn.is_available()
        )
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self._packed else weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
            return product
        return functional.linear(x, self._weight, self._bias)


class Weights:
    """The tensors of every shard, by name."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._shard_of: dict[str, safe_open] = {}
        for path in weight_files(folder):
            try:
                shard = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read the weights in {path}: {error}") from None
            self._shard_of |= dict.fromkeys(shard.keys(), shard)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._shard_of:
            raise StartupError(f"the model's weights lack {name}")
        tensor: Tensor = self._shard_of[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise StartupError(f"{name} is stored as {tensor.dtype}: quantized weights are not supported")
        return tensor.to(self._device, self._dtype)

    def linear(self, prefix: str, inputs: int, **outputs: int) -> Linear:
        """One matrix for several projections of the same input, with biases if the model has them."""
        names = {f"{prefix}{name}": size for name, size in outputs.items()}
        weight = torch.cat([self.tensor(f"{name}.weight", size, inputs) for name, size in names.items()])
        if not any(f"{name}.bias" in self._shard_of for name in names):
            return Linear(weight)
        return Linear(weight, torch.cat([self.tensor(f"{name}.bias", size) for name, size in names.items()]))
