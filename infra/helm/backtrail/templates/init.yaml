{{- if .Values.init.enabled }}
{{- $part := dict "root" . "part" "init" "args" (list "init") "memory" "512Mi" "signs" true }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "backtrail.name" $part }}
  labels: {{- include "backtrail.labels" $part | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      {{- include "backtrail.pod" $part | nindent 6 }}
{{- end }}
