{{- /* RBAC cannot say "only its own pods" or "only to grant to others", so these narrow what it grants. */}}
{{- define "slipway.admissionPolicy" }}
{{- $ := .root }}
{{- $account := printf "%s-%s" (include "slipway.name" $) .service }}
{{- $name := printf "%s-%s" $account .name }}
{{- $labels := include "slipway.labels" (list $ .service) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-{{ .service }}
      expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:{{ $account }}'
  matchConstraints:
    resourceRules:
      - {{ merge (dict) .policy.match (dict "apiVersions" (list "v1")) | toJson }}
  validations:
    {{- range .policy.validations }}
    - {{ merge (dict "reason" "Forbidden") . | toJson }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}

{{- if not .Values.observe }}
{{- $policies := .Files.Get "files/policies.yaml" | fromYaml }}
{{- range $service, $_ := include "slipway.services" . | fromJson }}
{{- range $name, $policy := get $policies $service | default dict }}
{{- include "slipway.admissionPolicy" (dict "root" $ "service" $service "name" $name "policy" $policy) }}
{{- end }}
{{- end }}
{{- end }}
