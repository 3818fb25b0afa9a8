apiVersion: 1
providers:
  - name: llm-resilience
    type: file
    options:
      path: /etc/grafana/dashboards
