"""A latency budget and first sizes, by arithmetic."""
