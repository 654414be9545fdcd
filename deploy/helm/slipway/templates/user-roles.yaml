{{- if .Values.rbac.aggregate }}
{{- $resources := include "slipway.resources" . | fromJson }}
{{- if .Values.observe }}{{ $resources = pick $resources "slipway.dev" }}{{ end }}
{{- $verbs := dict "view" (list "get" "list" "watch") "edit" (list "get" "list" "watch" "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $verbs := $verbs }}
---
# No role here may write a status or a Queue, which is how a job would skip its queue.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "slipway.name" $ }}-{{ $role }}
  labels:
    {{- include "slipway.labels" (list $ "") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- if eq $role "view" }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  {{- range $group, $plurals := $resources }}
  {{- if eq $role "edit" }}{{ $plurals = without $plurals "queues" }}{{ end }}
  {{- /* A Notification may hold its key, and `view` shows no secrets. */}}
  {{- if eq $role "view" }}{{ $plurals = without $plurals "notifications" }}{{ end }}
  {{- $below := ternary "status" "scale" (eq $role "view") }}
  {{- if eq $group "kubeflow.org" }}
  {{- range $plurals }}{{ $plurals = append $plurals (printf "%s/%s" . $below) }}{{ end }}
  {{- end }}
  - {{ dict "apiGroups" (list $group) "resources" $plurals "verbs" $verbs | toJson }}
  {{- end }}
{{- end }}
---
# It is part of no other role. Bind it to those who may erase jobs from history.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "slipway.name" $ }}-erase
  labels:
    {{- include "slipway.labels" (list $ "") | nindent 4 }}
rules:
  - {apiGroups: [slipway.dev], resources: [history], verbs: [delete]}
{{- end }}
