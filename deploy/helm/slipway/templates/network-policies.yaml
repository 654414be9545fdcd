{{- /* Takes the root, a name, the pods' own labels, and ingress rules. */}}
{{- define "slipway.networkPolicy" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "slipway.metadata" (slice . 0 2) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ merge (include "slipway.selector" (list (first .) "") | fromYaml) (index . 2) | toJson }}
  policyTypes: [Ingress]
  {{- with last . }}
  ingress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $release := include "slipway.selector" (list $ "") | fromYaml }}
{{- $component := "app.kubernetes.io/component" }}
{{- $http := list (dict "port" 8080) }}

{{- $scrapes := ternary list (list (dict "from" .scrapers "ports" $http)) (empty .scrapers) }}
{{- include "slipway.networkPolicy" (list $ "default" dict $scrapes) }}

{{- $clients := ternary dict (dict "from" .clients) (empty .clients) }}
{{- include "slipway.networkPolicy" (list $ "server" (dict $component "server") (list (set $clients "ports" $http))) }}

{{- /* The API server's address differs from cluster to cluster, and any TrainJob's pod may report its progress. */}}
{{- include "slipway.networkPolicy" (list $ "webhook" (dict $component "admission") (list (dict "ports" (list (dict "port" 9443))))) }}

{{- $ours := dict "podSelector" (dict "matchLabels" $release) }}
{{- $messages := dict "from" (prepend .consumers $ours) "ports" (list (dict "port" 4222)) }}
{{- $routes := dict "from" (list $ours) "ports" (list (dict "port" 6222)) }}
{{- include "slipway.networkPolicy" (list $ "nats" (dict $component "nats") (list $messages $routes)) }}

{{- $users := dict "key" $component "operator" "In" "values" (append (include "slipway.databaseUsers" $ | splitList " ") "backup") }}
{{- $users = dict "podSelector" (dict "matchLabels" $release "matchExpressions" (list $users)) }}
{{- include "slipway.networkPolicy" (list $ "postgres" (dict $component "postgres") (list (dict "from" (list $users) "ports" (list (dict "port" 5432))))) }}
{{- end }}
{{- end }}
