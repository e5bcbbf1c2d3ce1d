{{- if and .Values.podMonitor.enabled (include "gradwatch.hasDaemonSet" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "gradwatch.metadata" (list . "" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "gradwatch.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {{ include "gradwatch.endpoint" . | indent 6 | trim }}
      {{- with .Values.daemonSet.tokenSecret }}
      authorization:
        credentials: { name: {{ quote . }}, key: token }
      {{- end }}
      {{- with .Values.daemonSet.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ quote $.Values.daemonSet.tlsServerName }}
        ca:
          secret: { name: {{ quote . }}, key: ca.crt }
      {{- end }}
{{- end }}
{{- if and .Values.podMonitor.enabled .Values.podMonitor.sidecars }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "gradwatch.metadata" (list . "-sidecars" .Values.podMonitor.labels) }}
spec:
  namespaceSelector: { any: true }
  selector:
    matchLabels: { gradwatch-sidecar: "true" }
  podMetricsEndpoints:
    - {{ include "gradwatch.endpoint" . | indent 6 | trim }}
{{- end }}
