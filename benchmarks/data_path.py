"""The whole path (HTTP, router, prefill, gRPC, decode) against transformers, in bfloat16 on the same cores.

Both sides are timed from the prompts to the last token, and no prompt is used twice.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import yaml
from openai import OpenAI
from ratios import compare
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from phasewise_cli.bench.client import run_load
from phasewise_cli.local.background import running
from phasewise_cli.traces import Arrival
from phasewise_engine.sources import model_folder

CASES = [  # name, streams, prompt tokens, answer tokens, the least ratio
    ("Prefill of 1,024 tokens", 1, 1024, 1, 0.8),
    ("Decode, 1 stream", 1, 32, 128, 1.0),
    ("Decode, 16 streams", 16, 32, 128, 1.5),
]


def counted(streams: int, prompt: int, answer: int) -> int:
    return streams * (prompt if answer == 1 else answer)


def phasewise_rate(url: str, streams: int, prompt: int, answer: int) -> float:
    began = time.perf_counter()
    _, results = asyncio.run(run_load(url, None, [Arrival(0, prompt, answer)] * streams))
    assert [result.output_tokens for result in results] == [answer] * streams, results
    return counted(streams, prompt, answer) / (time.perf_counter() - began)


def transformers_rate(model: PreTrainedModel, streams: int, prompt: int, answer: int) -> float:
    ids = torch.tensor([random.choices(range(1000, 30_000), k=prompt) for _ in range(streams)])
    began = time.perf_counter()
    lengths = {"min_new_tokens": answer, "max_new_tokens": answer}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    assert output.shape == (streams, prompt + answer)
    return counted(streams, prompt, answer) / (time.perf_counter() - began)


def same_answer(url: str, model: PreTrainedModel, folder: Path) -> bool:
    """A quick and wrong path must not pass."""
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ours = OpenAI(base_url=url, api_key="unused").chat.completions.create(
        model="chat", messages=question, temperature=0
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    answers = ours.choices[0].message.content, tokenizer.decode(tokens, skip_special_tokens=True)
    print(f"Answers: {answers[0]!r} and {answers[1]!r}")
    return answers[0] == answers[1]


def main() -> bool:
    resource = yaml.safe_load((Path(__file__).parent.parent / "examples/smollm2.yaml").read_text())
    one = {"gpus": 0, "maxReplicas": 1}
    resource["spec"] |= {"engine": {"dtype": "bfloat16"}, "prefill": one, "decode": one}
    folder = model_folder(resource["spec"]["model"]["uri"], "main")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    print(f"Phasewise against transformers, with {torch.get_num_threads()} threads each")
    with tempfile.TemporaryDirectory() as work:
        Path(work, "service.json").write_text(json.dumps(resource))
        with running(Path(work, "service.json"), Path(work)) as service:
            passed = [same_answer(service.url, model, folder)]
            for name, *shape, floor in CASES:
                ours, theirs = (
                    partial(phasewise_rate, service.url, *shape),
                    partial(transformers_rate, model, *shape),
                )
                passed.append(compare(name, "tokens/s", ours, theirs, floor))
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
