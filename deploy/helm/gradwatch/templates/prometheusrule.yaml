{{- if .Values.prometheusRule.enabled }}
{{- $docs := printf "runbook_url: %s/" (trimSuffix "/" .Values.prometheusRule.docsUrl) }}
{{- $alerts := .Files.Get "files/alerts.yml" | replace "runbook_url: docs/" $docs | fromYaml }}
{{- $recording := .Files.Get "files/recording.yml" | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gradwatch.metadata" (list . "" .Values.prometheusRule.labels) }}
spec:
  groups:
    {{- concat $alerts.groups $recording.groups | toYaml | nindent 4 }}
{{- end }}
