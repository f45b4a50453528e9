# Prometheus rules, for replicas that are each scraped under the job "gannet".
groups:
  - name: gannet
    rules:
      - alert: GannetAbsent
        expr: absent(gannet_engine_healthy{job="gannet"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica has a working engine.

      - alert: GannetDown
        expr: up{job="gannet"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not answer; its log's last line gives the cause."

      - alert: GannetStuck
        expr: gannet_engine_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} makes no progress; restart it and check its GPU."

      - alert: GannetFailing
        expr: increase(gannet_requests_total{outcome=~"failed|interrupted"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.outcome }} requests; see its log."

      - alert: GannetRefusing
        expr: >-
          sum without (outcome) (rate(gannet_requests_total{outcome=~"overloaded|expired"}[5m]))
          / sum without (outcome) (rate(gannet_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} answers over 1% of requests with 429; add replicas."

      - alert: GannetQueueing
        expr: min_over_time(vllm:num_requests_waiting{job="gannet"}[5m]) > 16
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a standing queue; add replicas."

      - alert: GannetPreempting
        expr: rate(gannet_preemptions_total[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} repeats work; lower --max-batch or enlarge the KV pool."

      - alert: GannetSlowToStart
        expr: histogram_quantile(0.95, rate(gannet_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps over 5% of requests 5 s from their first token."
