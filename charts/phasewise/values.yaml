image:
  # Where `make images IMAGE=...` pushed to. The default suits images that are loaded onto the nodes.
  repository: localhost/phasewise
  # The control plane's tag. Empty: the chart's appVersion.
  tag: ""
  # Whole image names for torch workers. Empty: the control plane's, with -cpu or -cuda after the tag.
  cpuWorker: ""
  cudaWorker: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist in this namespace, and in that of each InferenceService.
  pullSecrets: []

crd:
  # Turn this off if you apply crds/ yourself. Uninstalling the chart never deletes the CRD.
  install: true

# Serve only these namespaces, with Roles in each and no ClusterRole. Empty: every namespace.
watchNamespaces: []

operator:
  # One holds a Lease and acts. The others stand by.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

prometheus:
  # Your own Prometheus, or anything with its query API. Empty: the chart runs a small one.
  url: ""
  # Labels that every query must also match, such as {cluster: prod-1} where one store serves many.
  matchers: {}
  # For `url`. The Secrets are in the chart's namespace, and may be renewed without a restart.
  bearerToken: {secretName: "", key: token}
  ca: {secretName: "", key: ca.crt}
  # Sent as X-Scope-OrgID, for Mimir and Cortex.
  tenant: ""
  # The Prometheus that runs while `url` is empty. It is for the scaler, so it keeps little.
  bundled:
    image: prom/prometheus:v3.5.0
    scrapeInterval: 5s
    retention: 6h
    # Where it sends alerts, each as host:port.
    alertmanagers: []
    resources:
      requests: {cpu: 50m, memory: 256Mi}
      limits: {memory: 1Gi}
    nodeSelector: {}
    tolerations: []

# Leaves only each router's port open to clients.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may read metrics, besides the operator and the bundled Prometheus.
  # With prometheus.url, name your scraper here. Until you do, any pod may read them.
  metricsFrom: []

# Tells the Prometheus Operator to scrape the operator, the routers and the workers.
podMonitor:
  # auto: when prometheus.url is set and the cluster knows the PodMonitor kind.
  enabled: auto
  # kube-prometheus-stack ignores a PodMonitor that lacks its label: {release: its-release-name}.
  labels: {}
  # From 5s to 60s. The pools react no sooner than the next scrape.
  interval: 10s

# The rules in files/alerts.yaml, as a PrometheusRule. The bundled Prometheus loads them unless this is false.
alerts:
  # auto: when prometheus.url is set and the cluster knows the PrometheusRule kind.
  enabled: auto
  # For the PrometheusRule. Empty: podMonitor.labels.
  labels: {}

# files/dashboard.json, as a ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: true
  labels: {grafana_dashboard: "1"}
  # Where the sidecar looks. Empty: this release's namespace.
  namespace: ""
