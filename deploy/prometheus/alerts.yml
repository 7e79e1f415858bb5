# The alerts match the prefixes `octavo` and `vllm`. Adjust the thresholds to your own targets.
groups:
  - name: octavo
    rules:
      - alert: OctavoDown
        expr: >-
          up{job="octavo"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler does not answer scrapes.
          description: Check its log, and that Prometheus sends the admin key. If an upgrade retired it, remove the target.

      - alert: OctavoNoWorkers
        expr: >-
          {__name__=~"(octavo|vllm):num_workers"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler has no worker.
          description: Its `worker dropped` lines say why workers left.

      - alert: OctavoRequestsFailing
        expr: >-
          sum by (job, instance) (increase({__name__=~"(octavo|vllm):request_failure_total", reason=~"no_workers|crashes_workers|non_finite_logits|frontend_exited"}[5m]))
          > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: Requests fail through no fault of their callers.
          description: The `outcome` of the `request ended` lines says how.

      - alert: OctavoQueueFull
        expr: >-
          increase({__name__=~"(octavo|vllm):error_replies_total", reason="queue_full"}[5m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because the queue is full.
          description: Add workers.

      - alert: OctavoSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (job, instance, le) (rate({__name__=~"(octavo|vllm):time_to_first_token_seconds_bucket"}[5m])))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.
          description: If the queue time is most of that, add workers.

      - alert: OctavoSlowStreams
        expr: >-
          histogram_quantile(0.95, sum by (job, instance, le) (rate({__name__=~"(octavo|vllm):inter_token_latency_seconds_bucket"}[5m])))
          > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One token in twenty takes over 0.5 s.
          description: Lower --max-num-seqs or --max-num-batched-tokens, and add workers.

      - alert: OctavoPreempting
        expr: >-
          rate({__name__=~"(octavo|vllm):num_preemptions_total"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache keeps running out.
          description: Give the workers a larger cache, or lower --max-num-seqs.

      - alert: OctavoFrontEndExited
        expr: >-
          increase({__name__=~"(octavo|vllm):num_frontend_exits_total"}[15m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: A front end has exited, and its calls were cut off.
          description: The `front end exited` line has its status, which is -9 if memory ran out.

      - alert: OctavoLogLinesDropped
        expr: >-
          increase({__name__=~"(octavo|vllm):log_lines_dropped_total"}[15m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: The log is losing lines.
          description: Whatever reads the scheduler's standard error is slow or gone.
