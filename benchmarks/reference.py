"""Prompts whose answers can be checked, and what transformers makes of them."""

import random
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Reference:
    def __init__(self, folder: Path) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._tokenizer, self._random = AutoTokenizer.from_pretrained(folder), random.Random(0)
        pieces = {token: self._tokenizer.decode([token]) for token in range(1000, 12_000)}
        self._words = [
            token for token, text in pieces.items() if text[0] == " " and text[1:].isalpha() and len(text) > 5
        ]
        self.text = cache(self._text)

    def prompt(self, tokens: int) -> list[int]:
        """A few random words, over and over. The next is so likely that rounding seldom matters."""
        return list(islice(cycle(self._random.sample(self._words, 7 if tokens < 200 else 37)), tokens))

    def agrees(self, prompt: list[int], tokens: int, text: str) -> bool:
        return text == self.text(tuple(prompt), tokens)

    def _text(self, prompt: tuple[int, ...], tokens: int) -> str:
        ids = torch.tensor([prompt])
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        return self._tokenizer.decode(
            self._model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
        )
