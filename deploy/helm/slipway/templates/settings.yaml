{{- /* Settings become variables, and a service ignores a variable that it does not know. */}}
{{- $flags := .Files.Get "files/settings.yaml" | fromYaml }}
{{- $any := list }}
{{- range values $flags }}{{ $any = concat $any . }}{{ end }}
{{- range $section, $known := set $flags "defaults" $any }}
{{- range $flag, $_ := (get $.Values $section).settings }}
{{- if not (has $flag $known) }}
{{- $whose := ternary "any service" (printf "`slipway serve %s`" $section) (eq $section "defaults") }}
{{- fail (printf "%s.settings.%s is not a flag of %s. There are: %s" $section $flag $whose ($known | uniq | sortAlpha | join ", ")) }}
{{- end }}
{{- end }}
{{- end }}
