"""What status tells an SRE: the measured figures, and the cause of a missed target."""
