# Every target reports the same gauges from the store, so they are joined with max, never sum.
groups:
  - name: llm-resilience
    rules:
      - alert: LLMStoreDown
        expr: min by (namespace) (resilience_store_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store is not answering, so hard budgets refuse calls.
          command: resilience doctor

      - alert: LLMTargetDown
        expr: up{job=~"resilience-.+"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      # Half-open counts too, or each probe would restart the five minutes.
      - alert: LLMBreakerOpen
        expr: max by (namespace, model, endpoint) (resilience_breaker_state) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The breaker of {{ $labels.model }} has not closed for five minutes.
          command: resilience breakers status

      # A pause ends and begins again while the failure lasts.
      - alert: LLMProviderRefusesKey
        expr: >
          max by (namespace, model, cause)
          (max_over_time(resilience_model_paused{cause!="retry_after"}[5m]))
        labels: {severity: critical}
        annotations:
          summary: "The provider refuses {{ $labels.model }}: {{ $labels.cause }}."
          command: resilience breakers status

      - alert: LLMBudgetHigh
        expr: >
          max by (namespace, period, unit, enforcement, scope)
          ((resilience_budget_spent + resilience_budget_unconfirmed) / (resilience_budget_limit > 0))
          >= 0.8
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.period }} budget is {{ $value | humanizePercentage }} spent.
          command: resilience budgets status

      # A hard budget refuses what might not fit, so it never quite reaches its limit.
      - alert: LLMBudgetExhausted
        expr: >
          max by (namespace, period, unit, scope)
          ((resilience_budget_spent + resilience_budget_unconfirmed)
          / (resilience_budget_limit{enforcement="hard", scope=""} > 0))
          >= 0.98
        labels: {severity: critical}
        annotations:
          summary: The hard {{ $labels.period }} budget for all calls is spent.
          command: resilience budgets status

      - alert: LLMCallsFailing
        expr: >
          sum by (namespace, model) (rate(resilience_calls_total{status!="success"}[5m]))
          / sum by (namespace, model) (rate(resilience_calls_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} fail."
          command: resilience status

      - alert: LLMFallbacksHigh
        expr: >
          sum by (namespace, model) (rate(resilience_fallbacks_total[5m]))
          / sum by (namespace, model) (rate(resilience_calls_total[5m]))
          > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} fall back."
          command: resilience breakers status

      - alert: LLMRateLimitQueueing
        expr: >
          sum by (namespace, model) (rate(resilience_rate_limit_wait_seconds_count[5m]))
          / sum by (namespace, model) (rate(resilience_attempts_total[5m]))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} queue."
          command: resilience limits status

      # A series begins at its first event, which increase() alone would miss.
      - alert: LLMModelUnpriced
        expr: >
          group by (namespace, model) (
          increase(resilience_unknown_cost_calls_total[15m]) > 0
          or (resilience_unknown_cost_calls_total > 0
          unless last_over_time(resilience_unknown_cost_calls_total[1h] offset 15m))
          or increase(resilience_refusals_total{reason="price"}[15m]) > 0
          or (resilience_refusals_total{reason="price"} > 0
          unless last_over_time(resilience_refusals_total[1h] offset 15m)))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has no price, so its calls are refused or their cost is unknown."
          command: resilience doctor
