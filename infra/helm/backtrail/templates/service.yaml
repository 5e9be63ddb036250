{{- $part := dict "root" . "part" "console" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "backtrail.name" $part }}
  labels: {{- include "backtrail.labels" $part | nindent 4 }}
spec:
  selector: {{- include "backtrail.labels" $part | nindent 4 }}
  ports:
    - {name: http, port: 4318}
    - {name: otlp-grpc, port: 4317}
