# A gated model on GPUs, downloaded once to a shared volume. First store the token:
#   kubectl create secret generic hf --from-literal=token="$HF_TOKEN"
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: serving.phasewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-8B-Instruct
    tokenSecretRef: {name: hf}
    cache: {claimName: models}
  engine:
    maxModelLen: 32768
  slo:
    ttft: {target: 800ms, percentile: 99, maxPromptTokens: 8000}
    itl: {target: 50ms}
  prefill:
    maxReplicas: 6
    template: &pod
      spec:
        containers:
          - name: main
            resources:
              requests: {cpu: "4", memory: 24Gi}
  decode:
    minReplicas: 2
    maxReplicas: 8
    template: *pod
