{{- if include "slipway.hasWebhook" . }}
{{- $name := printf "%s-webhook" (include "slipway.name" .) }}
{{- $it := list . "webhook" }}
{{- $certManager := .Values.webhook.certManager }}
apiVersion: v1
kind: Service
metadata:
  {{- include "slipway.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "slipway.selector" (list . "admission") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook, appProtocol: https}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels:
    {{- include "slipway.labels" $it | nindent 4 }}
  {{- if $certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
  - name: validate.slipway.dev
    admissionReviewVersions: [v1]
    # It records who submitted each job.
    sideEffects: NoneOnDryRun
    # The reconcilers apply the same rules.
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /validate}
    {{- with .Values.namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
    rules:
      {{- range $group, $plurals := include "slipway.resources" . | fromJson }}
      - apiGroups: [{{ $group }}]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: {{ toJson (without $plurals "workloads") }}
      {{- end }}

{{- /* The admission service registers the webhooks for covered namespaces, which go with the one above. */}}
{{- $group := dict "apiGroups" (list "admissionregistration.k8s.io") }}
{{- $own := list "list" "watch" "create" "patch" "delete" }}
{{- $source := merge (dict "resources" (list "validatingwebhookconfigurations") "resourceNames" (list $name) "verbs" (list "list" "watch")) $group }}
{{- $holds := merge (dict "resources" (list "mutatingwebhookconfigurations") "resourceNames" (list $name) "verbs" $own) $group }}
{{- $submitters := merge (dict "resources" (list "validatingwebhookconfigurations") "resourceNames" (list (printf "%s-submitters" $name)) "verbs" $own) $group }}
{{- include "slipway.grant" (dict "root" . "component" "admission" "suffix" "-webhooks" "rules" (list $source $holds $submitters)) }}

{{- if include "slipway.hasProgress" . }}
{{- $rule := dict "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "validatingwebhookconfigurations") "resourceNames" (list $name) "verbs" (list "list" "watch") }}
{{- include "slipway.grant" (dict "root" . "component" "training" "suffix" "-progress" "rules" (list $rule)) }}
{{- end }}

{{- if not $certManager.enabled }}
---
# The admission service fills it in, and sets the webhook's caBundle to match.
apiVersion: v1
kind: Secret
metadata:
  {{- include "slipway.metadata" $it | nindent 2 }}
{{- $to := dict "root" . "component" "admission" "suffix" "-certificates" }}
{{- $rule := dict "resourceNames" (list $name) "verbs" (list "get" "update") }}
{{- $secret := merge (dict "apiGroups" (list "") "resources" (list "secrets")) $rule }}
{{- $configuration := merge (dict "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "validatingwebhookconfigurations")) $rule }}
{{- include "slipway.grant" (merge (dict "rules" (list $secret) "namespace" .Release.Namespace) $to) }}
{{- include "slipway.grant" (merge (dict "rules" (list $configuration)) $to) }}

{{- else }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "slipway.metadata" $it | nindent 2 }}
spec:
  secretName: {{ $name }}-tls
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  duration: {{ .Values.webhook.certificateLifetime }}
  issuerRef: {{ $certManager.issuerRef | default (dict "name" $name) | toJson }}
{{- if not $certManager.issuerRef }}
---
# A CA that outlives many certificates, so that a renewal leaves the caBundle as it is.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "slipway.metadata" $it | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "slipway.metadata" (list . "webhook-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  secretName: {{ $name }}-ca
  duration: 87600h
  issuerRef: {name: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "slipway.metadata" (list . "webhook-ca") | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
{{- end }}
