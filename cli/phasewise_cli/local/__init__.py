"""Local mode: the same resource, router, workers and scaler, as child processes."""
