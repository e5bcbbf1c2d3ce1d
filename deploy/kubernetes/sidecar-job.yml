# A two-node training Job with the daemon as a native sidecar (Kubernetes 1.29 or later). Put your
# image, with the gradwatch wheel installed, and your script in place of these.
apiVersion: v1
kind: Service
metadata:
  name: llama
spec:
  clusterIP: None
  publishNotReadyAddresses: true # So that the ranks find each other while a sidecar restarts.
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
  backoffLimit: 0
  template:
    metadata:
      labels:
        gradwatch-sidecar: "true" # The chart's PodMonitor scrapes these pods.
    spec:
      subdomain: llama
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000 # The same for both containers, since the socket is its owner's.
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # It has no startup probe, which the trainer would wait for, and no readiness probe, which
        # would make the pod unready. Its image is the trainer's, so there is no other pull to fail.
        - name: gradwatch
          image: &image trainer:latest
          restartPolicy: Always
          command:
            - gradwatch
            - serve
            - --data=/var/lib/gradwatch
            - --http=0.0.0.0:19470
            - --metrics-only
            - --linger=20s
            - --alertmanager=http://alertmanager-operated.monitoring:9093
          env:
            - &address { name: GRADWATCH_ADDRESS, value: "unix:/run/gradwatch/daemon.sock" }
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - &socket { name: gradwatch-socket, mountPath: /run/gradwatch }
            - { name: gradwatch-data, mountPath: /var/lib/gradwatch }
      containers:
        - name: trainer
          image: *image
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=llama-0.llama
            - --master-port=29500
            - train.py
          env:
            - *address
            - { name: GRADWATCH_JOB, value: llama }
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - *socket
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: gradwatch-socket, emptyDir: {} }
        # No sizeLimit, since passing it would evict the trainer too. The daemon caps its own store.
        - { name: gradwatch-data, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
