{{- define "gradwatch.name" -}}
{{- ternary .Release.Name (printf "%s-gradwatch" .Release.Name) (contains "gradwatch" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "gradwatch.selector" -}}
app.kubernetes.io/name: gradwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Its pods must not match the daemons' selector. */}}
{{- define "gradwatch.viewSelector" -}}
app.kubernetes.io/name: gradwatch-view
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Empty if there is no DaemonSet. */}}
{{- define "gradwatch.hasDaemonSet" -}}
{{- if and .Values.daemonSet.enabled .Values.daemonSet.image.repository }}true{{ end -}}
{{- end -}}

{{/* Takes the root, a suffix for the name, more labels, and perhaps annotations. */}}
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
  {{- with slice . 3 | first }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* What the pods of `daemonSet` and `view` have in common. Takes those values. */}}
{{- define "gradwatch.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .imagePullSecrets }}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- with .affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end -}}

{{/* The flag for an archive that the pod can reach. Takes the root, and "daemonSet" or "view". */}}
{{- define "gradwatch.archive" -}}
{{- $key := index . 1 -}}
{{- $set := get (index . 0).Values $key -}}
{{- if hasPrefix "s3://" $set.archive -}}
  {{- if not (or $set.s3Secret $set.env) -}}
    {{- fail (printf "an archive in S3 needs %s.s3Secret, or its variables in %s.env" $key $key) -}}
  {{- end -}}
{{- else if not $set.claim -}}
  {{- fail (printf "an archive in a folder needs %s.claim" $key) -}}
{{- else if not (hasPrefix (printf "%s/" (clean $set.mountPath)) (printf "%s/" (clean $set.archive))) -}}
  {{- fail (printf "%s.archive must be under %s.mountPath, which is %s" $key $key $set.mountPath) -}}
{{- end -}}
{{- printf "--archive=%s" $set.archive | quote -}}
{{- end -}}

{{/* The rules know the daemons as job="gradwatch". */}}
{{- define "gradwatch.endpoint" -}}
port: gradwatch
interval: {{ .Values.podMonitor.interval }}
relabelings:
  - { action: replace, targetLabel: job, replacement: gradwatch }
  - { action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name] }
{{- end -}}
