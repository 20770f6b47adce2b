{{- define "phasewise.name" -}}
{{- if contains "phasewise" .Release.Name }}{{ .Release.Name | trunc 52 | trimSuffix "-" }}
{{- else }}{{ printf "%s-phasewise" .Release.Name | trunc 52 | trimSuffix "-" }}{{ end }}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "phasewise.selector" -}}
app.kubernetes.io/name: phasewise
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "phasewise.labels" -}}
{{ include "phasewise.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "phasewise.metadata" -}}
name: {{ include "phasewise.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "phasewise.labels" . | nindent 2 }}
{{- end }}

{{/* A ServiceAccount, its binding, and the start of its ClusterRole. The rules follow. */}}
{{- define "phasewise.account" -}}
{{- $name := printf "%s-%s" (include "phasewise.name" (first .)) (last .) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "phasewise.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "phasewise.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ (first .).Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "phasewise.labels" . | nindent 4 }}
{{- end }}

{{/* What both pods share. It takes (list $ VALUES COMPONENT). */}}
{{- define "phasewise.pod" -}}
serviceAccountName: {{ include "phasewise.name" (first .) }}-{{ last . }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{ toJson (index . 1).nodeSelector }}
tolerations: {{ toJson (index . 1).tolerations }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "phasewise.containerSecurity" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{/* A container argument in which $(NAME) stays text. */}}
{{- define "phasewise.argument" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}
