"""The operator: spec models, manifests, rollout, signals, the scaler and the kopf handlers."""
