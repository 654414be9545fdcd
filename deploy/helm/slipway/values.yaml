image:
  # Built from deploy/Dockerfile.
  repository: slipway
  # The chart's appVersion if empty. It may end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# In every row of history and every event.
clusterName: default
# Serve only these namespaces, with rights in them alone. Empty means all.
namespaces: []
# Only report on what other operators run. No upstream CRD, webhook or right to write is installed.
observe: false
# Only observe a kind while a known operator for it runs. It takes the right to list Deployments.
detectRivals: true
# Keep Istio's sidecar off job and build pods, unless their templates ask for it.
disableIstioSidecar: false

# Users' URLs (downloads, registries and notifications) may lead to public addresses, to the Services
# of their own namespace, and to what is allowed here.
addressGuard:
  # Host names and addresses, such as minio.storage.svc. They are allowed in any case.
  allowHosts: []
  # Private ranges, such as 10.20.0.0/16.
  allowNetworks: []
  # Refused even if public or allowed. List the cluster's own if they are public, as with IPv6.
  refuseNetworks: []

crds:
  # Install and upgrade the CRDs of the kinds that are on. They outlive the release.
  install: true

rbac:
  # Add Slipway's kinds to the roles view, edit and admin.
  aggregate: true

# What each service gets, unless its own section has the same key. Maps are merged.
defaults:
  replicas: 2
  # Flags of `slipway serve`, without their dashes, such as `log-level: debug`.
  settings: {}
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

admission: {}
status: {}
notifier: {}
server: {}

training:
  kubeflow:
    PyTorchJob: true
    TFJob: true
    MPIJob: true
    XGBoostJob: true
    JAXJob: true
    PaddleJob: true
  kubedl:
    PyTorchJob: true
    TFJob: true
    MPIJob: true
    XGBoostJob: true
    XDLJob: true
    MarsJob: true
    ElasticDLJob: true
  # Kinds that get a Deployment of their own, such as [PyTorchJob].
  dedicated: []

ray:
  enabled: true

builder:
  enabled: true
  # Where images go, such as registry.example.com. Builds wait until it is set.
  registry: ""
  # A Secret of the type kubernetes.io/dockerconfigjson that may push there.
  registrySecret: ""

webhook:
  enabled: true
  # A CA and a certificate are made anew after a third of this.
  certificateLifetime: 2160h
  certManager:
    enabled: false
    # Such as {kind: ClusterIssuer, name: internal}. If empty, the chart makes a CA of its own.
    issuerRef: {}

# A Secret with the bundled stores' passwords, in letters and digits, under the keys postgres,
# nats-internal, nats-public, nats-consumer and nats-route. If empty, one is made in the cluster.
passwordsSecret: ""

nats:
  external:
    # Use your own NATS: a Secret with `url`, and optionally `public-url` for the consumers' account.
    secret: ""
    # A Secret whose `ca.crt` signed the servers' certificates.
    caSecret: ""
  # Copies of each stream and, when bundled, servers: 1, 3 or 5.
  replicas: 1
  image: nats:2.15.1-alpine
  storage: {size: 8Gi, className: ""}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  podSecurityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
  nodeSelector: {}
  tolerations: []

postgres:
  external:
    # Use your own Postgres: a Secret with its address under `key`.
    secret: ""
    key: url
    # A Secret whose `ca.crt` signed the server's certificate, which is then verified in full.
    caSecret: ""
  image: postgres:18
  storage: {size: 20Gi, className: ""}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  podSecurityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999}
  nodeSelector: {}
  tolerations: []

tracing:
  # An OTLP/gRPC collector, such as http://collector.monitoring:4317.
  endpoint: ""

# These need the Prometheus operator, and Grafana's sidecar for dashboards.
monitoring:
  serviceMonitor: false
  prometheusRule: false
  dashboard: false
  # On all three, for whatever selects them.
  labels: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# Each list holds the peers, as in a NetworkPolicy's `from`, that may connect beside Slipway itself.
networkPolicy:
  enabled: false
  # To the server. Empty means anyone.
  clients: []
  # To NATS.
  consumers: []
  # To each service's metrics.
  scrapers: []
