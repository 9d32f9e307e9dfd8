# promtool test rules rules.test.yml
rule_files: [rules.yml]

tests:
  - name: a busy, healthy fleet raises nothing
    interval: 1m
    input_series:
      - {series: 'handrail_steps_total{result="succeeded"}', values: 0+96x60}
      - {series: 'handrail_steps_total{result="failed"}', values: 0+4x60}
      - {series: handrail_decisions_total, values: 0+1000x60}
      - {series: handrail_commit_conflicts_total, values: 0+4x60}
      - {series: 'handrail_submissions_total{result="accepted"}', values: 0+50x60}
      - {series: 'handrail_submissions_total{result="repeated"}', values: 0+50x60}
      - {series: 'handrail_interventions_total{result="applied"}', values: 0+1x60}
      - {series: 'handrail_interventions_total{result="expired"}', values: 0+1x60}
      - {series: 'handrail_demand{instance="a"}', values: 150x60}
      - {series: 'handrail_demand{instance="b"}', values: 150x60}
      - {series: handrail_capacity, values: 100x60}
      - {series: handrail_redis_memory_ratio, values: 0.5x60}
      - {series: handrail_outbox_letters, values: 6000-100x60}
      - {series: handrail_breakers_opened_total, values: 3x60}
      - {series: 'handrail_config_reloads_total{result="refused"}', values: 1x60}
      - {series: 'handrail_cards_total{result="undeliverable"}', values: 1x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 50m, exp_samples: []}
      - expr: round(handrail:interventions:per_1000_tasks1h)
        eval_time: 60m
        exp_samples: [{value: 20}]

  - name: a few failures in a quiet fleet raise nothing
    interval: 1m
    input_series:
      - {series: 'handrail_steps_total{result="succeeded"}', values: 0x30}
      - {series: 'handrail_steps_total{result="failed"}', values: 0+1x30}
      - {series: handrail_decisions_total, values: 0+1x30}
      - {series: handrail_commit_conflicts_total, values: 0x20 1x10}
      - {series: handrail_demand, values: 0x30}
      - {series: handrail_capacity, values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'handrail_steps_total{result="succeeded"}', values: 0+94x30}
      - {series: 'handrail_steps_total{result="failed"}', values: 0+6x30}
      - {series: handrail_decisions_total, values: 0+1000x30}
      - {series: handrail_commit_conflicts_total, values: 0+6x30}
      - {series: handrail_demand, values: 201x30}
      - {series: handrail_capacity, values: 100x30}
      - {series: handrail_redis_memory_ratio, values: 0.7x30}
      - {series: handrail_outbox_letters, values: 0+1x30}
      - {series: handrail_breakers_opened_total, values: 0x25 1x5}
      - {series: 'handrail_config_reloads_total{result="refused"}', values: _x25 1x5}
      - {series: 'handrail_cards_total{result="undeliverable", channel="new"}', values: _x25 1x5}
      - {series: 'handrail_cards_total{result="undeliverable", channel="old"}', values: 1x25 2x5}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="HandrailStepsFailing"}', value: 1}
          - {labels: '{alertname="HandrailStateDrift"}', value: 1}
          - {labels: '{alertname="HandrailBacklog"}', value: 1}
          - {labels: '{alertname="HandrailRedisFilling"}', value: 1}
          - {labels: '{alertname="HandrailResultsStuck"}', value: 1}
          - {labels: '{alertname="HandrailBreakerOpened"}', value: 1}
          - {labels: '{alertname="HandrailConfigurationRefused"}', value: 1}
          - {labels: '{alertname="HandrailCardsUndeliverable"}', value: 2}

  - name: the workers go, then Redis, then every replica
    interval: 1m
    input_series:
      - {series: handrail_demand, values: 5x9 NaN NaN NaN NaN NaN stale}
      - {series: handrail_capacity, values: 0x9 NaN NaN NaN NaN NaN stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="HandrailNoWorkers"}', value: 1}]
      - expr: *firing
        eval_time: 14m
        exp_samples: [{labels: '{alertname="HandrailRedisUnreachable"}', value: 1}]
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="HandrailDown"}', value: 1}]
