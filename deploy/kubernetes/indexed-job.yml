# Two nodes that resume from the safe checkpoint after a crash or an eviction. After a critical
# incident the Job fails, since the same data and weights would fail in the same way.
# docs/guide.md says what to put in place of the image, the script and the claim.
apiVersion: v1
kind: Service
metadata:
  name: llama
spec:
  clusterIP: None
  publishNotReadyAddresses: true # The pods meet before they are ready.
  selector:
    batch.kubernetes.io/job-name: llama
  ports:
    - { name: rendezvous, port: 29500 }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6 # It counts pods, and a crash fails them all: 3 restarts of 2 nodes.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: { containerName: trainer, operator: In, values: [93] }
      - action: Ignore # An evicted pod does not count against backoffLimit.
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template:
    metadata:
      labels:
        gradwatch-sidecar: "true" # The chart's PodMonitor scrapes these pods.
    spec:
      subdomain: llama
      restartPolicy: Never
      terminationGracePeriodSeconds: 90 # For the trainer to end, and then 20 s for the archive.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # A Job replaces its pods one by one. This ends when every index has a new pod, so the last
        # attempt's archive is whole, and all nodes choose the same checkpoint.
        - name: wait-for-all
          image: &image trainer:latest
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=llama-0.llama
            - --master-port=29499
            - --rdzv-conf=timeout=3600 # Longer than an old pod can hang in a collective.
            - --no-python
            - "true"
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - &tmp { name: tmp, mountPath: /tmp }
      containers:
        - name: trainer
          image: *image
          command:
            - gradwatch
            - run
            - --archive=/shared/gradwatch
            - --data=/var/lib/gradwatch
            - --attach
            - --resume # train.py reads RESUME_FROM, which is empty at the first start.
            - --stop-on=critical
            - --http=0.0.0.0:19470
            - --metrics-only
            - --alertmanager=http://alertmanager-operated.monitoring:9093
            - --page-url=http://gradwatch-view:19470
            - --
          args:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=llama-0.llama
            - --master-port=29500
            - train.py
          env:
            - { name: GRADWATCH_JOB, value: llama }
            - { name: GRADWATCH_OWNER, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          ports:
            - { name: gradwatch, containerPort: 19470 }
          resources:
            limits: { nvidia.com/gpu: 8 }
          securityContext: *confined
          volumeMounts:
            - *tmp
            - { name: shared, mountPath: /shared }
            - { name: gradwatch-data, mountPath: /var/lib/gradwatch }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        # ReadWriteMany, for the checkpoints and the archive.
        - { name: shared, persistentVolumeClaim: { claimName: training } }
        # No sizeLimit, since passing it would evict the pod. The daemon caps its own store.
        - { name: gradwatch-data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
