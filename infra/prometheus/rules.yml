# These rules assume one fleet per Prometheus. Every replica reports the same fleet-wide gauges, so
# the rules take their `max`.
groups:
  - name: handrail-health
    rules:
      - record: handrail:step_success:ratio15m
        expr: >
          sum(rate(handrail_steps_total{result="succeeded"}[15m]))
          / sum(rate(handrail_steps_total[15m]))
      - record: handrail:state_drift:ratio15m
        expr: >
          sum(rate(handrail_commit_conflicts_total[15m])) / sum(rate(handrail_decisions_total[15m]))
      - record: handrail:interventions:per_1000_tasks1h
        expr: >
          1000 * (sum(rate(handrail_interventions_total{result="applied"}[1h])) or vector(0))
          / (sum(rate(handrail_submissions_total{result=~"accepted|blocked"}[1h])) > 0)

  - name: handrail-alerts
    rules:
      - alert: HandrailStepsFailing
        expr: >
          handrail:step_success:ratio15m < 0.95 and sum(increase(handrail_steps_total[15m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Fewer than 95% of model and tool calls succeed. Their spans say why.
      - alert: HandrailStateDrift
        expr: >
          handrail:state_drift:ratio15m > 0.005
          and sum(increase(handrail_commit_conflicts_total[15m])) >= 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 0.5% of commits meet an unexpected state. Look for stalling workers.
      - alert: HandrailNoWorkers
        expr: max(handrail_capacity) == 0 and max(handrail_demand) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Tasks are ready, and no worker is alive.
      - alert: HandrailBacklog
        expr: max(handrail_demand) > 2 * (max(handrail_capacity) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More tasks wait for a slot than there are slots. Add workers or model capacity.
      - alert: HandrailRedisUnreachable
        # The gauge is NaN while Redis is unreachable, and only NaN differs from itself.
        expr: count(handrail_demand != handrail_demand) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot reach Redis, and none of its tasks moves.
      - alert: HandrailRedisFilling
        expr: max(handrail_redis_memory_ratio) > 0.65
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Intake stops taking tasks at 75% of Redis's memory. Add some, or shorten retention.
      - alert: HandrailResultsStuck
        expr: max(handrail_outbox_letters) > 0 and max(deriv(handrail_outbox_letters[5m])) >= 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The broker is not confirming results. They are kept until it does.
      - alert: HandrailDown
        expr: absent(handrail_demand)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica can be scraped.
      - alert: HandrailBreakerOpened
        expr: sum(increase(handrail_breakers_opened_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A tool or model is failing, and calls to it are held. The console says which.
      # A labelled counter first appears at 1, which `increase` misses. Each `unless` catches that.
      - alert: HandrailConfigurationRefused
        expr: >
          count(increase(handrail_config_reloads_total{result="refused"}[15m]) > 0
          or handrail_config_reloads_total{result="refused"}
          unless handrail_config_reloads_total offset 15m) > 0
        labels: {severity: warning}
        annotations:
          summary: A change of the file, or of a tool, is not in force. The log says why.
      - alert: HandrailCardsUndeliverable
        expr: >
          count by (channel) (increase(handrail_cards_total{result="undeliverable"}[15m]) > 0
          or handrail_cards_total{result="undeliverable"}
          unless handrail_cards_total offset 15m) > 0
        labels: {severity: warning}
        annotations:
          summary: Approvers are not getting their cards through {{ $labels.channel }}.
