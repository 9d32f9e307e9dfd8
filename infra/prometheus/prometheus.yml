global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # Compose's DNS resolves a service's name to the addresses of all its replicas.
  - job_name: handrail
    dns_sd_configs:
      - {names: [intake], type: A, port: 7400, refresh_interval: 10s}
      - {names: [intervention], type: A, port: 7401, refresh_interval: 10s}
      - {names: [worker], type: A, port: 7402, refresh_interval: 10s}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: service}
