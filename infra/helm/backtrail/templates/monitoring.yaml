{{- if .Values.alertRules.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- toYaml .Values.alertRules.labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: backtrail
      app.kubernetes.io/instance: {{ .Release.Name }}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{- toYaml .Values.alertRules.labels | nindent 4 }}
spec: {{- .Files.Get "prometheus-rules.yml" | nindent 2 }}
{{- end }}
