# Two nodes that are started again together, from the safe checkpoint, after a crash or an eviction.
# After a critical incident the JobSet fails, since the same data and weights would fail in the same way.
# docs/guide.md says what to put in place of the image, the script and the claim.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama
spec:
  network: { enableDNSHostnames: true, publishNotReadyAddresses: true }
  failurePolicy:
    maxRestarts: 3
    restartStrategy: BlockingRecreate # Every old pod has ended before a new one chooses a checkpoint.
    rules:
      - { name: stopped, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy] }
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0 # Any failure goes to the JobSet.
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: { containerName: trainer, operator: In, values: [93] }
          template:
            metadata:
              labels:
                gradwatch-sidecar: "true" # The chart's PodMonitor scrapes these pods.
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 90 # For the trainer to end, and then 20 s for the archive.
              automountServiceAccountToken: false
              securityContext:
                runAsNonRoot: true
                runAsUser: 1000
                fsGroup: 1000
                fsGroupChangePolicy: OnRootMismatch
                seccompProfile: { type: RuntimeDefault }
              containers:
                - name: trainer
                  image: trainer:latest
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
                    - --master-addr=llama-node-0-0.llama
                    - --master-port=29500
                    - train.py
                  env:
                    - { name: GRADWATCH_JOB, value: llama }
                    - name: GRADWATCH_OWNER
                      valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
                  ports:
                    - { name: gradwatch, containerPort: 19470 }
                  resources:
                    limits: { nvidia.com/gpu: 8 }
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities: { drop: [ALL] }
                  volumeMounts:
                    - { name: shared, mountPath: /shared }
                    - { name: gradwatch-data, mountPath: /var/lib/gradwatch }
                    - { name: tmp, mountPath: /tmp }
                    - { name: shared-memory, mountPath: /dev/shm }
              volumes:
                # ReadWriteMany, for the checkpoints and the archive.
                - { name: shared, persistentVolumeClaim: { claimName: training } }
                # No sizeLimit, since passing it would evict the pod. The daemon caps its own store.
                - { name: gradwatch-data, emptyDir: {} }
                - { name: tmp, emptyDir: {} }
                - { name: shared-memory, emptyDir: { medium: Memory } }
