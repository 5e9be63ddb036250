apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsUser: 10001, fsGroup: 10001}
      initContainers:
        - name: backtrail
          image: {{ .Values.backtrailImage | quote }}
          args: [sidecar]
          restartPolicy: Always  # so it starts before the agent, and is stopped after it (Kubernetes 1.29 or later)
          env:
            - {name: BACKTRAIL_KAFKA, value: {{ .Values.kafka | quote }}}
          envFrom:
            - secretRef: {name: {{ .Values.secret }}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: spool, mountPath: /data}
      containers:
        - name: agent
          image: {{ .Values.agentImage | quote }}
      volumes:
        - {name: spool, emptyDir: {}}  # use a claim to survive the loss of the pod
