{{- if .Values.prometheusRule.enabled }}
{{- $docs := trimSuffix "/" .Values.prometheusRule.docsUrl }}
{{- $alerts := .Files.Get "files/alerts.yml" | fromYaml }}
{{- range $alerts.groups }}
  {{- range .rules }}
    {{- $link := dig "annotations" "runbook_url" "" . }}
    {{- if hasPrefix "docs/" $link }}
      {{- $_ := set .annotations "runbook_url" (print $docs (trimPrefix "docs" $link)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $recording := .Files.Get "files/recording.yml" | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gradwatch.metadata" (list . "" .Values.prometheusRule.labels) }}
spec:
  groups:
    {{- concat $alerts.groups $recording.groups | toYaml | nindent 4 }}
{{- end }}
