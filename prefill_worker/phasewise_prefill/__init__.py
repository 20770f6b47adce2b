"""The prefill role: admits prompts, and holds and serves their KV."""
