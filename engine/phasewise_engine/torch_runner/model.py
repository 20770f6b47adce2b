"""The forward pass of a Llama-family model, over the tokens of many requests laid end to end."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from phasewise_engine.architecture import Architecture
from phasewise_engine.torch_runner.attention import PagedAttention
from phasewise_engine.torch_runner.rope import Rope, rotate
from phasewise_engine.torch_runner.weights import Linear, Weights


class Norm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight, self._eps = weight, eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._weight.shape, self._weight, self._eps)


class Layer:
    def __init__(self, index: int, model: Architecture, weights: Weights) -> None:
        self._index, self._model = index, model
        prefix = f"model.layers.{index}."
        attention, mlp = prefix + "self_attn.", prefix + "mlp."
        queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim

        def norm(name: str, size: int) -> Norm:
            return Norm(weights.tensor(f"{prefix}{name}.weight", size), model.norm_eps)

        self._attention_norm = norm("input_layernorm", model.hidden)
        self._qkv = weights.linear(attention, model.hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        self._qk_norms = (
            [norm(f"self_attn.{x}_norm", model.head_dim) for x in "qk"] if model.qk_norm else None
        )
        self._output = weights.linear(attention, queries, o_proj=model.hidden)
        self._mlp_norm = norm("post_attention_layernorm", model.hidden)
        self._gate_up = weights.linear(
            mlp, model.hidden, gate_proj=model.intermediate, up_proj=model.intermediate
        )
        self._down = weights.linear(mlp, model.intermediate, down_proj=model.hidden)

    def __call__(self, x: Tensor, rotation: tuple[Tensor, Tensor], attend: PagedAttention) -> Tensor:
        heads, kv_heads = self._model.heads, self._model.kv_heads
        qkv = self._qkv(self._attention_norm(x)).view(len(x), -1, self._model.head_dim)
        qk, v = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if self._qk_norms:
            qk = torch.cat([self._qk_norms[0](qk[:, :heads]), self._qk_norms[1](qk[:, heads:])], 1)
        qk = rotate(qk, *rotation)
        x = x + self._output(attend(self._index, qk[:, :heads], qk[:, heads:], v))
        gate, up = self._gate_up(self._mlp_norm(x)).chunk(2, -1)
        return x + self._down(silu(gate).mul_(up))


class Llama:
    def __init__(self, model: Architecture, weights: Weights) -> None:
        self._embeddings = weights.tensor("model.embed_tokens.weight", model.vocab_size, model.hidden)
        self._rope = Rope(model.rope, model.head_dim, self._embeddings.device)
        self._layers = [Layer(index, model, weights) for index in range(model.layers)]
        self._norm = Norm(weights.tensor("model.norm.weight", model.hidden), model.norm_eps)
        if model.tied_embeddings:
            self._head = Linear(self._embeddings)
        else:
            self._head = weights.linear("", model.hidden, lm_head=model.vocab_size)

    def hidden_states(self, tokens: list[int], attend: PagedAttention) -> Tensor:
        x = self._embeddings[tokens]
        rotation = self._rope.at(attend.positions, x.dtype)
        for layer in self._layers:
            x = layer(x, rotation, attend)
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._head(self._norm(hidden_states)).float()
