# Two Ray workers with a daemon beside each. The driver gets the safe checkpoint in RESUME_FROM, and
# the ranks stop at a critical incident. docs/guide.md says what to put in place of the image,
# the script and the claim, and docs/reference/frameworks.md what the script does.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama
spec:
  entrypoint: >-
    gradwatch run --archive=/shared/gradwatch --data=/var/lib/gradwatch --resume -- python train.py
  # KubeRay would try again whatever the status, also after a critical incident.
  backoffLimit: 0
  shutdownAfterJobFinishes: true
  # KubeRay's own submitter does not pass `restricted`. It fills in the command.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000 # The same for every container, since the socket is its owner's.
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: submitter
          image: &image trainer:latest
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: { num-cpus: "0" } # No rank runs here.
      template:
        spec:
          securityContext: *user
          containers:
            - name: ray
              image: *image
              env:
                - &job { name: GRADWATCH_JOB, value: llama }
                - &owner
                  name: GRADWATCH_OWNER
                  valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
              resources:
                limits: { cpu: 2, memory: 8Gi }
              securityContext: *confined
              volumeMounts:
                - &shared { name: shared, mountPath: /shared }
                - &data { name: gradwatch-data, mountPath: /var/lib/gradwatch }
                - &tmp { name: tmp, mountPath: /tmp }
          volumes:
            # ReadWriteMany, for the checkpoints and the archive.
            - &shared-volume { name: shared, persistentVolumeClaim: { claimName: training } }
            # No sizeLimit, since passing it would evict the pod. The daemon caps its own store.
            - &data-volume { name: gradwatch-data, emptyDir: {} }
            - &tmp-volume { name: tmp, emptyDir: {} }
    workerGroupSpecs:
      - groupName: node
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels:
              gradwatch-sidecar: "true" # The chart's PodMonitor scrapes these pods.
          spec:
            terminationGracePeriodSeconds: 90 # For Ray to end, and then 20 s for the archive.
            securityContext: *user
            initContainers:
              # It has no startup probe, which Ray would wait for, and no readiness probe, which would
              # make the pod unready. Its image is the trainer's, so there is no other pull to fail.
              - name: gradwatch
                image: *image
                restartPolicy: Always
                command:
                  - gradwatch
                  - serve
                  - --archive=/shared/gradwatch
                  - --data=/var/lib/gradwatch
                  - --http=0.0.0.0:19470
                  - --metrics-only
                  - --alertmanager=http://alertmanager-operated.monitoring:9093
                  - --page-url=http://gradwatch-view:19470
                env:
                  - &address { name: GRADWATCH_ADDRESS, value: "unix:/run/gradwatch/daemon.sock" }
                  - *owner
                ports:
                  - { name: gradwatch, containerPort: 19470 }
                livenessProbe: # A failure restarts this container alone.
                  httpGet: { path: /-/healthy, port: gradwatch }
                  initialDelaySeconds: 60
                  periodSeconds: 30
                  timeoutSeconds: 10
                resources:
                  requests: { cpu: 100m, memory: 256Mi }
                  limits: { memory: 1Gi }
                securityContext: *confined
                volumeMounts:
                  - &socket { name: gradwatch-socket, mountPath: /run/gradwatch }
                  - *shared
                  - *data
                  - *tmp
            containers:
              - name: ray
                image: *image
                env:
                  - *address
                  - *job
                  - *owner
                  - { name: GRADWATCH_ATTACH, value: "1" }
                  - { name: GRADWATCH_OPTIONS, value: '{"stop_on": "critical"}' }
                resources:
                  limits: { cpu: 32, memory: 256Gi, nvidia.com/gpu: 8 }
                securityContext: *confined
                volumeMounts: [*socket, *shared, *tmp]
            volumes:
              - { name: gradwatch-socket, emptyDir: {} }
              - *shared-volume
              - *data-volume
              - *tmp-volume
