# Prometheus's alert rules for `invoke watch --port PORT`, scraped under the job name gpufleet.
groups:
  - name: gpufleet
    rules:
      - alert: GpufleetCheckFails
        expr: gpufleet_check_status{status="fail", check!~"gpu\\.(health|count)"} == 1
        # Longer than a deploy takes to restart a service.
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} fails {{ $labels.check }}"
          fix: "invoke validate --limit {{ $labels.host }}"
      - alert: GpufleetGpuFault
        expr: gpufleet_check_status{status="fail", check=~"gpu\\.(health|count)"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} has a faulty or missing GPU"
          fix: "invoke validate --limit {{ $labels.host }} --only gpu"
      - alert: GpufleetCheckWarns
        expr: gpufleet_check_status{status=~"warn|unknown"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} gives {{ $labels.status }} for {{ $labels.check }}"
          fix: "invoke validate --limit {{ $labels.host }}"
      - alert: GpufleetReplicaOut
        expr: gpufleet_withdrawn == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.host }} is still out of traffic"
          fix: "invoke history --limit {{ $labels.host }}"
      - alert: GpufleetWatchStale
        # Healing holds up the rounds while a replica drains or starts.
        expr: time() - gpufleet_validated_timestamp_seconds > 3 * gpufleet_watch_interval_seconds + 900 or gpufleet_watch_round_ok == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "the watch makes no rounds"
          fix: "journalctl -u gpufleet-watch"
      - alert: GpufleetWatchDown
        expr: absent(up{job="gpufleet"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "the watch does not answer"
          fix: "systemctl status gpufleet-watch"
      - alert: GpufleetWebhookDown
        expr: gpufleet_watch_alerts_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "the webhook takes no alerts"
          fix: "journalctl -u gpufleet-watch"
