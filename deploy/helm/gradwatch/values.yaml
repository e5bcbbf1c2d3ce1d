# A daemon on each node. It needs host paths, so it cannot run under Pod Security `restricted`.
daemonSet:
  # It is made only if image.repository is set as well.
  enabled: true
  # Build deploy/Dockerfile, and push it to your registry. The tag defaults to the chart's version.
  image: { repository: "", tag: "", pullPolicy: IfNotPresent }
  imagePullSecrets: []
  # On each node. Any pod that mounts the socket's folder can report.
  socketFolder: /run/gradwatch
  dataFolder: /var/lib/gradwatch
  maxSize: 2GiB # As for --max-size: 1.5GiB, 512Mi.
  # As for `view`, below. The daemons write there as user 19470.
  archive: ""
  s3Secret: ""
  claim: ""
  mountPath: /shared
  # The keys of deploy/gradwatch.yml.
  config: {}
  # Every instance, if the daemons are to push as well: [http://alertmanager-0.example:9093]
  alertmanagers: []
  # A Secret with the key `url`. To have posts link to a page, add --page-url=URL to extraArgs.
  webhookSecret: ""
  # A Secret with the key `token`. With it, the page and --from are served, and all needs the token.
  # Without it, only /metrics is served.
  tokenSecret: ""
  # A Secret with tls.crt, tls.key and ca.crt, for HTTPS, and a name that its certificate has.
  tlsSecret: ""
  tlsServerName: gradwatch
  extraArgs: []
  env: [] # As in a container: [{ name: HTTPS_PROXY, value: "http://proxy.example:3128" }]
  # It is headless, since each daemon knows only its own node.
  service: { enabled: true, annotations: {} }
  annotations: {}
  podAnnotations: {}
  priorityClassName: ""
  affinity: {}
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 1Gi }
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

# The page of every job in an archive. It passes `restricted`.
view:
  enabled: false
  image: { repository: "", tag: "", pullPolicy: IfNotPresent }
  imagePullSecrets: []
  # s3://BUCKET/PREFIX, or a folder under mountPath.
  archive: ""
  # For S3: a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and any of AWS_SESSION_TOKEN,
  # AWS_REGION and AWS_ENDPOINT_URL.
  s3Secret: ""
  # For a folder: a ReadWriteMany claim. Mount it where the jobs do, so that checkpoints can be checked.
  claim: ""
  mountPath: /shared
  # The user who writes a folder archive. With null, as on OpenShift, the cluster chooses.
  runAsUser: 1000
  # Required: a Secret with the key `token`.
  tokenSecret: ""
  # The address that browsers use, if there is an Ingress or another proxy.
  pageUrl: ""
  replicas: 1
  extraArgs: []
  env: []
  service: { type: ClusterIP, annotations: {} }
  annotations: {}
  podAnnotations: {}
  priorityClassName: ""
  affinity: {}
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 1Gi }
  nodeSelector: {}
  tolerations: []

# These two need the Prometheus Operator, and the labels that your Prometheus selects by.
podMonitor:
  enabled: true
  labels: {}
  interval: 5s # As Prometheus writes times: 30s, 1m.
  # Also scrape the pods, in any namespace, that have the label gradwatch-sidecar: "true".
  sidecars: true
prometheusRule:
  enabled: true
  labels: {}
  # Where your copy of the docs folder is, for the alerts' runbook links.
  docsUrl: docs

dashboards:
  enabled: true
  # What Grafana's dashboard sidecar looks for.
  labels: { grafana_dashboard: "1" }
