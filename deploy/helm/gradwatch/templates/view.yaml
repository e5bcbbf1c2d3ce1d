{{- if .Values.view.enabled }}
{{- $set := .Values.view }}
{{- range $key, $value := dict "image.repository" $set.image.repository "archive" $set.archive "tokenSecret" $set.tokenSecret }}
  {{- if not $value }}{{ fail (printf "view.enabled needs view.%s" $key) }}{{ end }}
{{- end }}
apiVersion: v1
kind: Service
{{ include "gradwatch.metadata" (list . "-view" dict $set.service.annotations) }}
spec:
  type: {{ $set.service.type }}
  selector:
    {{- include "gradwatch.viewSelector" . | nindent 4 }}
  ports:
    - { name: http, port: 19470, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
{{ include "gradwatch.metadata" (list . "-view" dict $set.annotations) }}
spec:
  replicas: {{ $set.replicas }}
  selector:
    matchLabels:
      {{- include "gradwatch.viewSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gradwatch.viewSelector" . | nindent 8 }}
      {{- with $set.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "gradwatch.pod" $set | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        {{- with $set.runAsUser }}
        runAsUser: {{ int64 . }}
        {{- end }}
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: view
          image: {{ printf "%s:%s" $set.image.repository ($set.image.tag | default .Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ $set.image.pullPolicy }}
          args:
            - view
            - {{ include "gradwatch.archive" (list . "view") }}
            - --http=0.0.0.0:19470
            - --token-file=/etc/gradwatch/token/token
            {{- with $set.pageUrl }}
            - {{ printf "--page-url=%s" . | quote }}
            {{- end }}
            {{- range $set.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $set.s3Secret }}
          envFrom: [{ secretRef: { name: {{ quote . }} } }]
          {{- end }}
          {{- with $set.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - { name: http, containerPort: 19470 }
          readinessProbe:
            httpGet: { path: /-/ready, port: http }
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { path: /-/healthy, port: http }
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson $set.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: token, mountPath: /etc/gradwatch/token, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- if $set.claim }}
            - { name: archive, mountPath: {{ quote $set.mountPath }}, readOnly: true }
            {{- end }}
      volumes:
        - { name: token, secret: { secretName: {{ quote $set.tokenSecret }} } }
        - { name: tmp, emptyDir: {} }
        {{- with $set.claim }}
        - { name: archive, persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true } }
        {{- end }}
{{- end }}
