# Redis, the exporter, Prometheus, Grafana and an example app. See docs/deploy.md.
name: llm-resilience

x-resilience: &resilience
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    RESILIENCE_STORE: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379
    SLACK_WEBHOOK_URL: ${SLACK_WEBHOOK_URL:-}
  depends_on:
    redis:
      condition: service_healthy
  init: true
  restart: unless-stopped

services:
  redis:
    image: redis:7.4
    # The ledgers are money: they must outlast a restart, and never be evicted.
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set it in deploy/.env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      retries: 30
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    restart: unless-stopped

  exporter:
    <<: *resilience
    command: [resilience, exporter, --host, 0.0.0.0, --port, "9464", --top, "5"]
    ports:
      - 127.0.0.1:9464:9464

  app:
    <<: *resilience
    command: [python, example/traffic.py, --host, 0.0.0.0, --port, "8000"]
    ports:
      - 127.0.0.1:8000:8000

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/llm-resilience.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  redis:
  prometheus:
  grafana:
