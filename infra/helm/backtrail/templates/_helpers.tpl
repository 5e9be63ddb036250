{{- define "backtrail.name" -}}
{{ printf "%s-%s" .root.Release.Name .part | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "backtrail.labels" -}}
app.kubernetes.io/name: backtrail
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{/* A pod's spec. Takes root, part, args, memory, and optionally image, cpu, port, ready and signs. */}}
{{- define "backtrail.pod" -}}
{{- $values := .root.Values -}}
{{- $_ := required "set settings.kafka to the brokers' addresses" $values.settings.kafka -}}
{{- $_ := required "set settings.s3_url to the object store's address" $values.settings.s3_url -}}
{{- with $values.serviceAccountName }}
serviceAccountName: {{ . }}
{{- end }}
automountServiceAccountToken: false
# Kubernetes would otherwise set BACKTRAIL_CONSOLE_PORT and the like, for each service.
enableServiceLinks: false
terminationGracePeriodSeconds: 60
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
containers:
  - name: {{ .part }}
    image: {{ .image | default (printf "%s:%v" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion)) | quote }}
    args: {{ toJson .args }}
    envFrom:
      - secretRef: {name: {{ $values.secrets.variables }}}
    env:
      {{- range $name, $value := $values.settings }}
      - name: BACKTRAIL_{{ upper $name }}
        value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
      {{- end }}
    resources:
      requests: {cpu: {{ .cpu | default "100m" | quote }}, memory: {{ .memory }}}
      limits: {memory: {{ .memory }}}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: data, mountPath: /data}
      - {name: tmp, mountPath: /tmp}
      - {name: keys, mountPath: /keys, readOnly: true}
    {{- if .port }}
    ports:
      - {name: {{ ternary "http" "metrics" (eq .part "console") }}, containerPort: {{ .port }}}
    startupProbe:
      httpGet: {path: /healthz, port: {{ .port }}}
      periodSeconds: 2
      failureThreshold: 60
    livenessProbe:
      httpGet: {path: /healthz, port: {{ .port }}}
      timeoutSeconds: 10
      failureThreshold: 6
    readinessProbe:
      httpGet: {path: {{ .ready }}, port: {{ .port }}}
      timeoutSeconds: 10
    {{- end }}
volumes:
  - name: data
    emptyDir: {sizeLimit: {{ $values.console.spoolSize }}}
  - name: tmp
    emptyDir: {}
  - name: keys
    secret:
      secretName: {{ $values.secrets.keys }}
      defaultMode: 288
      items:
        {{- toYaml $values.secrets.readerKeys | nindent 8 }}
        {{- if .signs }}
        - {key: signing.pem, path: signing.pem}
        {{- end }}
{{- end }}
