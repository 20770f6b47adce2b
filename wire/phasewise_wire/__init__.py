"""What the parts of Phasewise agree on: the protocol, KV framing, hashes, metrics and settings."""
