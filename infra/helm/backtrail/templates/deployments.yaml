{{- $listen := list "--listen" "0.0.0.0:9464" }}
{{- $worker := dict "part" "worker" "replicas" .Values.worker.replicas "args" (concat (list "process" "--engine" .Values.worker.engine) $listen) "memory" (printf "%dMi" (int .Values.settings.memory_mb)) "cpu" .Values.worker.cpu "port" 9464 "ready" "/readyz" "signs" true }}
{{- $alerter := dict "part" "alerter" "replicas" .Values.alerter.replicas "args" (prepend $listen "alerts") "memory" "256Mi" "port" 9464 "ready" "/readyz" }}
{{- $watcher := dict "part" "watcher" "replicas" .Values.watcher.replicas "args" (prepend $listen "watch") "memory" .Values.watcher.memory "image" .Values.watcher.image "port" 9464 "ready" "/readyz" }}
{{- $auditor := dict "part" "auditor" "replicas" 1 "args" (list "audit" "--across-runs" "--every" (toString (int .Values.auditor.everySeconds))) "memory" "512Mi" }}
{{- $console := dict "part" "console" "replicas" .Values.console.replicas "args" (list "serve" "--host" "0.0.0.0" "--grpc-port" "4317") "memory" .Values.console.memory "port" 4318 "ready" "/healthz" }}
{{- if lt (int .Values.settings.memory_mb) 384 }}
{{- fail "settings.memory_mb is a worker's memory limit too, and must be at least 384" }}
{{- end }}
{{- range list $worker $alerter $watcher $auditor $console }}
{{- $part := set . "root" $ }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "backtrail.name" $part }}
  labels: {{- include "backtrail.labels" $part | nindent 4 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- include "backtrail.labels" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "backtrail.labels" $part | nindent 8 }}
    spec: {{- include "backtrail.pod" $part | nindent 6 }}
{{- end }}
