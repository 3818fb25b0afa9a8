# For `promtool test rules`. Each test has series that must fire and series that must not.
rule_files:
  - ../../deploy/prometheus/rules.yml

tests:
  - name: the store is down, but not for a blip
    interval: 1m
    input_series:
      - {series: 'resilience_store_up{namespace="a", job="app"}', values: 1 0 0 0}
      - {series: 'resilience_store_up{namespace="a", job="exporter"}', values: 1 1 1 1}
      - {series: 'resilience_store_up{namespace="b", job="app"}', values: 1 1 0 1}
    alert_rule_test:
      - eval_time: 2m
        alertname: LLMStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: The store is not answering, so hard budgets refuse calls.
              command: resilience doctor

  - name: one of our targets is down
    interval: 1m
    input_series:
      - {series: 'up{job="resilience-app", instance="app:8000"}', values: 0x6}
      - {series: 'up{job="resilience-exporter", instance="exporter:9464"}', values: 1x6}
      - {series: 'up{job="other", instance="db:9100"}', values: 0x6}
    alert_rule_test:
      - eval_time: 6m
        alertname: LLMTargetDown
        exp_alerts:
          - exp_labels: {severity: warning, job: resilience-app, instance: "app:8000"}
            exp_annotations: {summary: "app:8000 cannot be scraped."}

  - name: a breaker stays open through its probes, and is told once for two targets
    interval: 1m
    input_series:
      - {series: 'resilience_breaker_state{model="a", job="app"}', values: 2 2 1 2 1 2 2}
      - {series: 'resilience_breaker_state{model="a", job="exporter"}', values: 2 2 1 2 1 2 2}
      - {series: 'resilience_breaker_state{model="b", job="app"}', values: 2 2 0 2 2 2 2}
    alert_rule_test:
      - eval_time: 6m
        alertname: LLMBreakerOpen
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: The breaker of a has not closed for five minutes.
              command: resilience breakers status

  - name: a billing failure is told between its pauses, and a Retry-After is not
    interval: 1m
    input_series:
      - {series: 'resilience_model_paused{model="a", cause="billing"}', values: 1 1 stale}
      - {series: 'resilience_model_paused{model="b", cause="retry_after"}', values: 1x3}
    alert_rule_test:
      - eval_time: 3m
        alertname: LLMProviderRefusesKey
        exp_alerts:
          - exp_labels: {severity: critical, model: a, cause: billing}
            exp_annotations:
              summary: "The provider refuses a: billing."
              command: resilience breakers status
      - {eval_time: 10m, alertname: LLMProviderRefusesKey, exp_alerts: []}

  - name: a budget fills, with what is unconfirmed, and a limit of zero is no news
    interval: 1m
    input_series:
      - {series: 'resilience_budget_spent{period="daily", enforcement="hard"}', values: 70 75 94}
      - {series: 'resilience_budget_unconfirmed{period="daily", enforcement="hard"}', values: 5x2}
      - {series: 'resilience_budget_limit{period="daily", enforcement="hard"}', values: 100x2}
      - {series: 'resilience_budget_spent{period="hourly", enforcement="soft"}', values: 0 0 9}
      - {series: 'resilience_budget_unconfirmed{period="hourly", enforcement="soft"}', values: 0x2}
      - {series: 'resilience_budget_limit{period="hourly", enforcement="soft"}', values: 5x2}
      - {series: 'resilience_budget_spent{period="total", enforcement="hard"}', values: 1x2}
      - {series: 'resilience_budget_unconfirmed{period="total", enforcement="hard"}', values: 0x2}
      - {series: 'resilience_budget_limit{period="total", enforcement="hard"}', values: 0x2}
    alert_rule_test:
      - {eval_time: 0m, alertname: LLMBudgetHigh, exp_alerts: []}
      - {eval_time: 1m, alertname: LLMBudgetExhausted, exp_alerts: []}
      - eval_time: 1m
        alertname: LLMBudgetHigh
        exp_alerts:
          - exp_labels: {severity: warning, period: daily, enforcement: hard}
            exp_annotations:
              summary: The daily budget is 80% spent.
              command: resilience budgets status
      - eval_time: 2m
        alertname: LLMBudgetExhausted
        exp_alerts:
          - exp_labels: {severity: critical, period: daily}
            exp_annotations:
              summary: The hard daily budget for all calls is spent.
              command: resilience budgets status

  - name: one model fails, falls back and queues, and another does so only a little
    interval: 1m
    input_series:
      - {series: 'resilience_calls_total{model="a", status="success"}', values: 0+90x20}
      - {series: 'resilience_calls_total{model="a", status="error"}', values: 0+6x20}
      - {series: 'resilience_calls_total{model="a", status="timeout"}', values: 0+4x20}
      - {series: 'resilience_calls_total{model="b", status="success"}', values: 0+99x20}
      - {series: 'resilience_calls_total{model="b", status="error"}', values: 0+1x20}
      - {series: 'resilience_fallbacks_total{model="a", to_model="b"}', values: 0+30x20}
      - {series: 'resilience_fallbacks_total{model="b", to_model="c"}', values: 0+10x20}
      - {series: 'resilience_attempts_total{model="a"}', values: 0+100x20}
      - {series: 'resilience_attempts_total{model="b"}', values: 0+100x20}
      - {series: 'resilience_rate_limit_wait_seconds_count{model="a"}', values: 0+50x20}
      - {series: 'resilience_rate_limit_wait_seconds_count{model="b"}', values: 0+5x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: LLMCallsFailing, exp_alerts: []}
      - eval_time: 20m
        alertname: LLMCallsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations: {summary: 10% of the calls to a fail., command: resilience status}
      - eval_time: 20m
        alertname: LLMFallbacksHigh
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: 30% of the calls to a fall back.
              command: resilience breakers status
      - eval_time: 20m
        alertname: LLMRateLimitQueueing
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: 50% of the requests to a queue.
              command: resilience limits status

  - name: a model's very first call without a price is told, and an old one is not
    interval: 1m
    input_series:
      - {series: 'resilience_unknown_cost_calls_total{model="new"}', values: _x25 1x30}
      - {series: 'resilience_unknown_cost_calls_total{model="old"}', values: 7x55}
      - {series: 'resilience_refusals_total{model="again", reason="price"}', values: 1x24 2x30}
      - {series: 'resilience_refusals_total{model="busy", reason="budget"}', values: 0+1x55}
    alert_rule_test:
      - eval_time: 30m
        alertname: LLMModelUnpriced
        exp_alerts:
          - exp_labels: {severity: warning, model: new}
            exp_annotations:
              summary: new has no price, so its calls are refused or their cost is unknown.
              command: resilience doctor
          - exp_labels: {severity: warning, model: again}
            exp_annotations:
              summary: again has no price, so its calls are refused or their cost is unknown.
              command: resilience doctor
      - {eval_time: 50m, alertname: LLMModelUnpriced, exp_alerts: []}
