{{/* A service's variables. Takes the root, the service, its values, and the kinds that it runs. */}}
{{- define "slipway.environment" -}}
{{- $ := .root -}}
{{- $name := include "slipway.name" $ -}}
{{- $flags := dict "listen" "0.0.0.0:8080" "cluster-name" $.Values.clusterName "nats-replicas" $.Values.nats.replicas -}}
{{- $optional := dict "namespaces" $.Values.namespaces "observe" $.Values.observe "ignore-rivals" (not $.Values.detectRivals) "otlp-endpoint" $.Values.tracing.endpoint "kinds" .kinds "disable-istio-sidecar" $.Values.disableIstioSidecar -}}
{{- if $.Values.nats.external.caSecret -}}
{{- $_ := set $flags "nats-ca" "/etc/slipway/nats/ca.crt" -}}
{{- end -}}
{{- range $login, $_ := include "slipway.natsLogins" $ | fromJson -}}
{{- if hasSuffix "creds" $login -}}
{{- $_ := set $flags $login (printf "/etc/slipway/%s/user.creds" $login) -}}
{{- else -}}
{{- $_ := set $flags $login (printf "/etc/slipway/%s/tls.crt" $login) -}}
{{- $_ = set $flags (replace "cert" "key" $login) (printf "/etc/slipway/%s/tls.key" $login) -}}
{{- end -}}
{{- end -}}
{{- if eq .service "admission" -}}
{{- /* The webhook must judge a job as its reconciler would. */ -}}
{{- $_ := merge $flags (pick ($.Values.training.settings | default dict) "gang-scheduler-name" "cluster-domain" "network" "wait-image" "wait-tries" "kubectl-delivery-image") -}}
{{- if include "slipway.hasWebhook" $ -}}
{{- $_ = set $flags "webhook-listen" "0.0.0.0:9443" -}}
{{- $_ = set $flags "webhook-configuration" (printf "%s-webhook" $name) -}}
{{- $_ = set $flags "unheld-work" $.Values.webhook.unheldWork -}}
{{- if $.Values.webhook.certManager.enabled -}}
{{- $_ = set $flags "webhook-cert-dir" "/etc/slipway/webhook" -}}
{{- else -}}
{{- $_ = set $flags "webhook-name" (printf "%s-webhook" $name) -}}
{{- $_ = set $flags "webhook-cert-lifetime" $.Values.webhook.certificateLifetime -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if eq .service "admission" -}}
{{- $_ := set $flags "placeholder-owner" (printf "%s-placeholders" $name) -}}
{{- end -}}
{{- if has .service (list "admission" "server") -}}
{{- $_ := set $optional "build-namespace" (dig "build-namespace" $.Values.builder.buildNamespace ($.Values.builder.settings | default dict)) -}}
{{- end -}}
{{- if and (eq .service "training") (include "slipway.hasProgress" $) -}}
{{- $_ := set $flags "progress-url" (printf "https://%s-webhook.%s.svc" $name $.Release.Namespace) -}}
{{- $_ = set $flags "progress-ca-from" (printf "%s-webhook" $name) -}}
{{- end -}}
{{- if eq .service "builder" -}}
{{- $_ := set $optional "registry" .own.registry -}}
{{- if eq (dig "build-namespace" .own.buildNamespace (.own.settings | default dict) | toString) $.Release.Namespace -}}
{{- fail "builder.buildNamespace cannot be Slipway's own, whose Secrets and accounts a request could then use" -}}
{{- end -}}
{{- $_ = set $optional "build-namespace" .own.buildNamespace -}}
{{- $_ = set $optional "build-security-context" .own.buildSecurityContext -}}
{{- $_ = set $optional "max-scratch-size" .own.scratch.size -}}
{{- $_ = set $optional "build-without-istio" $.Values.disableIstioSidecar -}}
{{- $_ = set $optional "registry-config" (and .own.registrySecret "/etc/slipway/registry/.dockerconfigjson") -}}
{{- end -}}
{{- if and $.Values.failureRules (has .service (list "admission" "training")) -}}
{{- /* The kubelet expands a single $ in a variable's value. */ -}}
{{- $_ := set $flags "failure-rules" (toRawJson $.Values.failureRules | replace "$" "$$") -}}
{{- end -}}
{{- if has .service (list "builder" "notifier") -}}
{{- range $key, $value := $.Values.addressGuard }}{{ $_ := set $optional (kebabcase $key) $value }}{{ end -}}
{{- end -}}
{{- range $flag, $value := $optional -}}
{{- if $value }}{{ $_ := set $flags $flag $value }}{{ end -}}
{{- end -}}
{{- range $flag, $value := mergeOverwrite $flags .own.settings }}
- name: SLIPWAY_{{ $flag | upper | replace "-" "_" }}
  {{- if kindIs "slice" $value }}
  value: {{ join "," $value | quote }}
  {{- else }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
  {{- end }}
{{- end }}

{{- with $.Values.nats.external.secret }}
- name: SLIPWAY_NATS_URL
  valueFrom:
    secretKeyRef: {name: {{ . }}, key: url}
- name: SLIPWAY_NATS_PUBLIC_URL
  valueFrom:
    secretKeyRef: {name: {{ . }}, key: public-url, optional: true}
{{- else }}
{{ include "slipway.password" (list $ "NATS_INTERNAL_PASSWORD" "nats-internal") }}
{{ include "slipway.password" (list $ "NATS_PUBLIC_PASSWORD" "nats-public") }}
- name: SLIPWAY_NATS_URL
  value: nats://slipway:$(NATS_INTERNAL_PASSWORD)@{{ $name }}-nats:4222
- name: SLIPWAY_NATS_PUBLIC_URL
  value: nats://publisher:$(NATS_PUBLIC_PASSWORD)@{{ $name }}-nats:4222
{{- end }}

{{- if has .service (include "slipway.databaseUsers" $ | splitList " ") }}
{{- with $.Values.postgres.external.secret }}
- name: SLIPWAY_DATABASE_URL
  valueFrom:
    secretKeyRef: {name: {{ . }}, key: {{ $.Values.postgres.external.key | quote }}}
{{- else }}
{{ include "slipway.password" (list $ "POSTGRES_PASSWORD" "postgres") }}
- name: SLIPWAY_DATABASE_URL
  value: postgres://slipway:$(POSTGRES_PASSWORD)@{{ $name }}-postgres/slipway
{{- end }}
{{- if $.Values.postgres.external.caSecret }}
- {name: PGSSLMODE, value: verify-full}
- {name: PGSSLROOTCERT, value: /etc/slipway/postgres/ca.crt}
{{- end }}
{{- end }}
{{- range .own.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "slipway.databaseUsers" -}}
admission notifier server status
{{- end }}

{{/* JSON: the Secrets with which the services log in to NATS, by the flag that names their file. */}}
{{- define "slipway.natsLogins" -}}
{{- $logins := dict -}}
{{- range $flag, $key := dict "nats-creds" "credsSecret" "nats-cert" "certSecret" "nats-public-creds" "publicCredsSecret" "nats-public-cert" "publicCertSecret" -}}
{{- with get $.Values.nats.external $key -}}
{{- $_ := required (printf "nats.external.secret is needed with nats.external.%s" $key) $.Values.nats.external.secret -}}
{{- $_ = set $logins $flag . -}}
{{- end -}}
{{- end -}}
{{- toJson $logins -}}
{{- end }}

{{/* JSON: the Secrets that a service mounts, by their directory under /etc/slipway. */}}
{{- define "slipway.mountedSecrets" -}}
{{- $ := .root -}}
{{- $secrets := dict -}}
{{- range $store := list "nats" "postgres" -}}
{{- with (get $.Values $store).external.caSecret -}}
{{- $_ := set $secrets $store (dict "secretName" . "items" (list (dict "key" "ca.crt" "path" "ca.crt"))) -}}
{{- end -}}
{{- end -}}
{{- range $login, $secret := include "slipway.natsLogins" $ | fromJson -}}
{{- $_ := set $secrets $login (dict "secretName" $secret) -}}
{{- end -}}
{{- if and (eq .service "admission") (include "slipway.hasWebhook" $) $.Values.webhook.certManager.enabled -}}
{{- $_ := set $secrets "webhook" (dict "secretName" (printf "%s-webhook-tls" (include "slipway.name" $))) -}}
{{- end -}}
{{- with .own.registrySecret -}}
{{- $_ := set $secrets "registry" (dict "secretName" .) -}}
{{- end -}}
{{- toJson $secrets -}}
{{- end }}
