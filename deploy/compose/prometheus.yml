global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: slipway
    static_configs:
      - targets:
          - admission:8080
          - builder:8080
          - notifier:8080
          - ray:8080
          - server:8080
          - status:8080
          - training:8080
    relabel_configs:
      - {source_labels: [__address__], regex: "([^:]+):.*", target_label: service}
