# Simulated Llama 70B workers: no GPU, no download and no torch, but real scaling.
# Each worker takes as long as two H100s would, and answers with nonsense.
apiVersion: serving.phasewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: simulated
spec:
  model:
    uri: hf://meta-llama/Llama-3.3-70B-Instruct # never fetched
  engine:
    type: simulated
    simulated: {profile: h100x2-llama-70b}
  slo:
    ttft: {target: 1.5s}
    itl: {target: 40ms}
  prefill: {gpus: 0, maxReplicas: 8}
  decode: {gpus: 0, maxReplicas: 8}
