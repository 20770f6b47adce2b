"""The scaler: a pure function from counters to pool sizes. docs/scaling.md explains the rule."""
