{{- if include "gradwatch.hasDaemonSet" . }}
{{- $set := .Values.daemonSet }}
{{- $image := printf "%s:%s" $set.image.repository ($set.image.tag | default .Chart.AppVersion | toString) }}
apiVersion: v1
kind: ConfigMap
{{ include "gradwatch.metadata" (list . "-config" dict) }}
data:
  gradwatch.yml: {{ toYaml $set.config | quote }}
{{- if $set.service.enabled }}
---
apiVersion: v1
kind: Service
{{ include "gradwatch.metadata" (list . "" dict $set.service.annotations) }}
spec:
  clusterIP: None
  selector:
    {{- include "gradwatch.selector" . | nindent 4 }}
  ports:
    - { name: gradwatch, port: 19470, targetPort: gradwatch }
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "gradwatch.metadata" (list . "" dict $set.annotations) }}
spec:
  selector:
    matchLabels:
      {{- include "gradwatch.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate: { maxUnavailable: 10% }
  template:
    metadata:
      labels:
        {{- include "gradwatch.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml $set.config | sha256sum | quote }}
        {{- with $set.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "gradwatch.pod" $set | nindent 6 }}
      terminationGracePeriodSeconds: 60 # It finishes the archive and its alerts.
      securityContext:
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes host folders for root.
        - name: own-folders
          image: {{ $image | quote }}
          imagePullPolicy: {{ $set.image.pullPolicy }}
          command: [chown, "19470:19470", /run/gradwatch, /var/lib/gradwatch]
          resources: {{ toJson $set.resources }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: socket, mountPath: /run/gradwatch }
            - { name: data, mountPath: /var/lib/gradwatch }
      containers:
        - name: gradwatch
          image: {{ $image | quote }}
          imagePullPolicy: {{ $set.image.pullPolicy }}
          args:
            - serve
            - --listen=unix:/run/gradwatch/daemon.sock
            - --socket-mode=666
            - --data=/var/lib/gradwatch
            - --max-size={{ $set.maxSize }}
            - --config=/etc/gradwatch/config/gradwatch.yml
            - --http=0.0.0.0:19470
            - {{ if $set.tokenSecret }}--token-file=/etc/gradwatch/token/token{{ else }}--metrics-only{{ end }}
            {{- if $set.tlsSecret }}
            - --http-tls=/etc/gradwatch/tls
            {{- end }}
            {{- if $set.archive }}
            - {{ include "gradwatch.archive" (list . "daemonSet") }}
            {{- end }}
            {{- range $set.alertmanagers }}
            - {{ printf "--alertmanager=%s" . | quote }}
            {{- end }}
            {{- range $set.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $set.s3Secret }}
          envFrom: [{ secretRef: { name: {{ quote . }} } }]
          {{- end }}
          {{- if or $set.webhookSecret $set.env }}
          env:
            {{- with $set.webhookSecret }}
            - name: GRADWATCH_WEBHOOK
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: url }
            {{- end }}
            {{- range $set.env }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - { name: gradwatch, containerPort: 19470 }
          {{- $scheme := ternary "HTTP" "HTTPS" (empty $set.tlsSecret) }}
          # It checks its whole store before it answers.
          startupProbe:
            httpGet: { path: /-/ready, port: gradwatch, scheme: {{ $scheme }} }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /-/healthy, port: gradwatch, scheme: {{ $scheme }} }
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson $set.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 19470
            runAsGroup: 19470
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/gradwatch }
            - { name: data, mountPath: /var/lib/gradwatch }
            - { name: config, mountPath: /etc/gradwatch/config, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- if $set.claim }}
            - { name: archive, mountPath: {{ quote $set.mountPath }} }
            {{- end }}
            {{- if $set.tokenSecret }}
            - { name: token, mountPath: /etc/gradwatch/token, readOnly: true }
            {{- end }}
            {{- if $set.tlsSecret }}
            - { name: tls, mountPath: /etc/gradwatch/tls, readOnly: true }
            {{- end }}
      volumes:
        - name: socket
          hostPath: { path: {{ quote $set.socketFolder }}, type: DirectoryOrCreate }
        - name: data
          hostPath: { path: {{ quote $set.dataFolder }}, type: DirectoryOrCreate }
        - name: config
          configMap: { name: {{ include "gradwatch.name" . }}-config }
        - { name: tmp, emptyDir: {} }
        {{- with $set.claim }}
        - { name: archive, persistentVolumeClaim: { claimName: {{ quote . }} } }
        {{- end }}
        {{- with $set.tokenSecret }}
        - { name: token, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with $set.tlsSecret }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
{{- end }}
