{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $bundled := printf "http://%s-prometheus.%s.svc:9090" (include "phasewise.name" $) .Release.Namespace }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "phasewise.metadata" (list $ "operator") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would both scale the pools
  selector:
    matchLabels:
      {{- include "phasewise.selector" (list $ "operator") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "phasewise.labels" (list $ "operator") | nindent 8 }}
    spec:
      {{- include "phasewise.pod" (list $ .Values.operator "operator") | nindent 6 }}
      containers:
        - name: main
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [phasewise, operator]
          args:
            - {{ print "--prometheus-url=" (.Values.prometheus.url | default $bundled) | include "phasewise.argument" }}
            {{- range $label, $value := .Values.prometheus.matchers }}
            - {{ print "--prometheus-matcher=" $label "=" $value | include "phasewise.argument" }}
            {{- end }}
            - {{ print "--image=" $image | quote }}
            - {{ print "--cpu-image=" (.Values.image.cpuWorker | default (print $image "-cpu")) | quote }}
            - {{ print "--cuda-image=" (.Values.image.cudaWorker | default (print $image "-cuda")) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.image.pullSecrets }}
            - {{ print "--image-pull-secret=" . | quote }}
            {{- end }}
          ports:
            - {name: probes, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          securityContext: {{ include "phasewise.containerSecurity" $ }}
          terminationMessagePolicy: FallbackToLogsOnError
