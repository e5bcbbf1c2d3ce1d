# A training Job that is tried again after a crash or a lost node, but not after a critical incident,
# since the same data and weights would fail in the same way. Put your image and script in place of these.
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: { containerName: trainer, operator: In, values: [93] }
      - action: Ignore # An eviction does not count against backoffLimit.
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: trainer:latest
          command:
            - gradwatch
            - run
            - --data=/var/lib/gradwatch
            - --resume # train.py reads RESUME_FROM, which is empty at the first start.
            - --stop-on=critical
            - --alertmanager=http://alertmanager-operated.monitoring:9093
          args: [--, torchrun, --nproc-per-node=8, train.py]
          env:
            - { name: GRADWATCH_JOB, value: llama }
          resources:
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: gradwatch-data, mountPath: /var/lib/gradwatch }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        # It outlives the pod, so the next knows where to resume. It must be a block device.
        - { name: gradwatch-data, persistentVolumeClaim: { claimName: llama-gradwatch } }
        - { name: shared-memory, emptyDir: { medium: Memory } }
