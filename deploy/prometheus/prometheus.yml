global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

# honor_labels keeps the stack's `namespace` where service discovery adds a label of that name.
scrape_configs:
  - job_name: resilience-app
    honor_labels: true
    static_configs:
      - targets: ["app:8000"]

  - job_name: resilience-exporter
    honor_labels: true
    static_configs:
      - targets: ["exporter:9464"]
