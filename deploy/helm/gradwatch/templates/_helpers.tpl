{{- define "gradwatch.name" -}}
{{- ternary .Release.Name (printf "%s-gradwatch" .Release.Name) (contains "gradwatch" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "gradwatch.selector" -}}
app.kubernetes.io/name: gradwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root, a suffix for the name, and more labels. */}}
{{- define "gradwatch.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "gradwatch.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "gradwatch.selector" $root | nindent 4 }}
    app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
    {{- with index . 2 }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{/* The rules know the daemons as job="gradwatch". */}}
{{- define "gradwatch.endpoint" -}}
port: gradwatch
interval: {{ .Values.podMonitor.interval }}
relabelings:
  - { action: replace, targetLabel: job, replacement: gradwatch }
  - { action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name] }
{{- end -}}
