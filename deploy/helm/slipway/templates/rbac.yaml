{{- define "slipway.rules" -}}
{{- $rules := list -}}
{{- range $rule := .rules -}}
{{- $verbs := $rule.verbs -}}
{{- if and $.readOnly (not (hasPrefix "slipway.dev" ($rule.group | default ""))) -}}
{{- $verbs = without $verbs "create" "update" "patch" "delete" "deletecollection" -}}
{{- end -}}
{{- if and $verbs (or (not $rule.when) (has $rule.when $.on)) -}}
{{- if not (hasPrefix "KINDS" (first $rule.resources)) -}}
{{- $granted := dict "apiGroups" (list $rule.group) "resources" $rule.resources "verbs" $verbs -}}
{{- with $rule.names }}{{ $_ := set $granted "resourceNames" . }}{{ end -}}
{{- $rules = append $rules $granted -}}
{{- else -}}
{{- $groups := dict -}}
{{- range $kind := $.kinds -}}
{{- if eq ($rule.group | default $kind.group) $kind.group -}}
{{- range $rule.resources -}}
{{- $_ := set $groups $kind.group (append (get $groups $kind.group | default list) (replace "KINDS" $kind.plural .)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $group, $resources := $groups -}}
{{- $rules = append $rules (dict "apiGroups" (list $group) "resources" $resources "verbs" $verbs) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $rules -}}
{{- end }}

{{- /* A role and its binding to a component's account: in `namespace`, or in the whole cluster.
With `unbound`, only the role. */}}
{{- define "slipway.grant" }}
{{- if .rules }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $account := printf "%s-%s" (include "slipway.name" .root) .component }}
{{- $name := printf "%s%s" $account (.suffix | default "") }}
{{- $metadata := dict "name" $name "labels" (include "slipway.labels" (list .root .component) | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
{{- with .annotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range .rules }}
  - {{ toJson . }}
  {{- end }}
{{- if not .unbound }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{- $kinds := include "slipway.jobKinds" . | fromJsonArray }}
{{- $services := include "slipway.services" . | fromJson }}
{{- /* What a rule's `when` may name. */}}
{{- $on := keys $services }}
{{- $buildNamespace := dig "build-namespace" .Values.builder.buildNamespace (.Values.builder.settings | default dict) }}
{{- if $buildNamespace }}{{ $on = append $on "buildNamespace" }}{{ end }}
{{- if not .Values.observe }}
{{- $on = append $on "running" }}
{{- if .Values.detectRivals }}{{ $on = append $on "rivals" }}{{ end }}
{{- if dig "training" "settings" "gang-scheduler-name" "" $services }}{{ $on = append $on "gangs" }}{{ end }}
{{- if eq (dig "ray" "settings" "dashboard-route" "" $services) "proxy" }}{{ $on = append $on "proxy" }}{{ end }}
{{- if .Values.training.kubeflow.MPIJob }}{{ $on = append $on "launchers" }}{{ end }}
{{- if include "slipway.hasProgress" . }}{{ $on = append $on "progress" }}{{ end }}
{{- if include "slipway.hasPlaceholders" . }}{{ $on = append $on "placeholders" }}{{ end }}
{{- range $kinds }}{{ $on = concat $on (list .kind .section) }}{{ end }}
{{- end }}

{{- $rights := .Files.Get "files/rights.yaml" | fromYaml }}
{{- range $service, $own := $services }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "slipway.metadata" (list $ $service) | nindent 2 }}
  {{- with $own.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- $rules := dict }}
{{- range $scope := list "cluster" "served" "invited" "building" "home" }}
{{- $readOnly := and $.Values.observe (eq $scope "served") }}
{{- $asked := dict "rules" (dig $service $scope list $rights) "on" $on "kinds" $kinds "readOnly" $readOnly }}
{{- $_ := set $rules $scope (include "slipway.rules" $asked | fromJsonArray) }}
{{- end }}
{{- $to := dict "root" $ "component" $service }}
{{- include "slipway.grant" (merge (dict "rules" $rules.invited "suffix" "-secrets" "unbound" true) $to) }}
{{- /* The namespaces in `.Values.namespaces` get the `invited` rules without a binding of their own. */}}
{{- if or $.Values.namespaces $.Values.rbac.allSecrets }}
{{- $_ := set $rules "served" (concat $rules.served $rules.invited) }}
{{- end }}
{{- with and $rules.building $buildNamespace }}
{{- include "slipway.grant" (merge (dict "rules" $rules.building "namespace" . "suffix" "-pods") $to) }}
{{- else }}
{{- $_ := set $rules "served" (concat $rules.served $rules.building) }}
{{- end }}
{{- $everywhere := concat $rules.cluster (ternary $rules.served list (empty $.Values.namespaces)) }}
{{- include "slipway.grant" (merge (dict "rules" $everywhere) $to) }}
{{- range $.Values.namespaces }}
{{- include "slipway.grant" (merge (dict "rules" $rules.served "namespace" .) $to) }}
{{- end }}
{{- include "slipway.grant" (merge (dict "rules" $rules.home "namespace" $.Release.Namespace "suffix" "-home") $to) }}
{{- end }}

{{- with dig "server" "settings" "ray-api-account" "" $services }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "serviceaccounts/token") "resourceNames" (list (base .)) "verbs" (list "create") }}
{{- include "slipway.grant" (dict "root" $ "component" "server" "suffix" "-ray-api" "namespace" (dir .) "rules" (list $rule)) }}
{{- end }}
