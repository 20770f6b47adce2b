"""Where the scaler's observations come from."""
