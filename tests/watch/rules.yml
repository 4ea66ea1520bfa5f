# For `promtool test rules`.
rule_files: [../../monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'gpufleet_check_status{host="a", check="host.disk", status="fail"}', values: 1x70}
      - {series: 'gpufleet_check_status{host="b", check="gpu.health", status="fail"}', values: 1x70}
      - {series: 'gpufleet_check_status{host="c", check="host.clock", status="warn"}', values: 1x70}
      - {series: 'gpufleet_check_status{host="d", check="host.disk", status="pass"}', values: 1x70}
      - {series: 'gpufleet_withdrawn{host="b", service="chat"}', values: 1x70}
      - {series: gpufleet_watch_alerts_waiting, values: 0x20 2x50}
      - {series: gpufleet_watch_interval_seconds, values: 60x70}
      - {series: gpufleet_watch_round_ok, values: 1x70}
      - {series: gpufleet_validated_timestamp_seconds, values: 0+60x30 1800x40}
      - {series: 'up{job="gpufleet"}', values: 1x60 0x10}
    alert_rule_test:
      - {alertname: GpufleetCheckFails, eval_time: 9m}
      - alertname: GpufleetCheckFails
        eval_time: 10m
        exp_alerts:
          - exp_labels: {host: a, check: host.disk, status: fail, severity: critical}
            exp_annotations: {summary: a fails host.disk, fix: invoke validate --limit a}
      - alertname: GpufleetGpuFault
        eval_time: 0m
        exp_alerts:
          - exp_labels: {host: b, check: gpu.health, status: fail, severity: critical}
            exp_annotations: {summary: b has a faulty or missing GPU, fix: invoke validate --limit b --only gpu}
      - {alertname: GpufleetCheckWarns, eval_time: 59m}
      - alertname: GpufleetCheckWarns
        eval_time: 60m
        exp_alerts:
          - exp_labels: {host: c, check: host.clock, status: warn, severity: warning}
            exp_annotations: {summary: c gives warn for host.clock, fix: invoke validate --limit c}
      - {alertname: GpufleetReplicaOut, eval_time: 59m}
      - alertname: GpufleetReplicaOut
        eval_time: 60m
        exp_alerts:
          - exp_labels: {host: b, service: chat, severity: warning}
            exp_annotations: {summary: chat on b is still out of traffic, fix: invoke history --limit b}
      - {alertname: GpufleetWatchStale, eval_time: 50m}
      - alertname: GpufleetWatchStale
        eval_time: 55m
        exp_alerts: &stale
          - exp_labels: {severity: critical}
            exp_annotations: {summary: the watch makes no rounds, fix: journalctl -u gpufleet-watch}
      - {alertname: GpufleetWatchDown, eval_time: 64m}
      - alertname: GpufleetWatchDown
        eval_time: 67m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: the watch does not answer, fix: systemctl status gpufleet-watch}
      - {alertname: GpufleetWebhookDown, eval_time: 30m}
      - alertname: GpufleetWebhookDown
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: the webhook takes no alerts, fix: journalctl -u gpufleet-watch}
  - interval: 1m
    input_series:
      - {series: gpufleet_watch_round_ok, values: 0x10}
    alert_rule_test:
      - {alertname: GpufleetWatchStale, eval_time: 6m, exp_alerts: *stale}
