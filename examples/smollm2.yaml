# A small real model that needs no GPU. It runs on a cluster, and with `phasewise up`.
apiVersion: serving.phasewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  slo:
    ttft: {target: 2s}
    itl: {target: 150ms}
  prefill: {gpus: 0, maxReplicas: 2}
  decode: {gpus: 0, maxReplicas: 2}
