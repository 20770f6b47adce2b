"""Models to test with."""

import json

from phasewise_engine.simulated.vocabulary import tokenizer_files

SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {
    "vocab_size": 1236,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_model(folder, family="Llama", shard_size="1GB", **config):
    """Save a small model with random weights, norms and biases, and return its folder."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(
        getattr(transformers, f"{family}Config")(**SMALL | config)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    files = tokenizer_files()
    tokenizer = json.loads(files.tokenizer_json)
    del tokenizer["model"]["vocab"][SMALL["vocab_size"] :]  # the words and the bytes
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(files.chat_template)
    return folder
