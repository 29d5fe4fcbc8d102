# The thresholds are starting points, to be fitted to the site.
groups:
  - name: outboard
    rules:
      - alert: OutboardAgentDown
        expr: up{job="outboard"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot be scraped'
          description: 'Jobs on this host cannot offload. Look at `journalctl -u outboard-agent` on its DPU.'

      - alert: OutboardProgressStuck
        expr: outboard_progress_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'The progress thread of {{ $labels.instance }} is stuck'
          description: 'No collective moves on this host. Restart the agent.'

      - alert: OutboardTeamFailed
        expr: increase(outboard_team_failures_total{kind!="aborted"}[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: 'A team failed on {{ $labels.instance }}: {{ $labels.kind }}'
          description: '`outboard status` names the job and the culprit.'

      - alert: OutboardOperationStalled
        expr: outboard_oldest_operation_seconds > 300
        labels:
          severity: warning
        annotations:
          summary: 'A collective on {{ $labels.instance }} has been open for over 5 minutes'
          description: '`outboard status` says whom it waits for.'

      - alert: OutboardStraggler
        expr: rate(outboard_rank_late_seconds_total[5m]) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'Job {{ $labels.job_name }} waits for rank {{ $labels.rank }} on {{ $labels.instance }}'
          description: 'The other ranks wait for it over a quarter of the time. Check that host''s load, clocks and storage.'

      - alert: OutboardPoolNearlyFull
        expr: outboard_teams / outboard_teams_limit > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} has little room for more teams'
          description: 'New teams will be refused. Raise `pool` in the agent''s config.'

      - alert: OutboardRefusingJobs
        expr: increase(outboard_refusals_total[5m]) > 0 unless max_over_time(outboard_draining[5m]) == 1
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} refuses clients or teams'
          description: 'Its log gives the reason under "refused a client".'

      - alert: OutboardRdmaRetransmits
        expr: sum by (instance, device, port) (rate(outboard_rdma_port_events_total{event=~"local_ack_timeout_err|packet_seq_err|implied_nak_seq_err|roce_adp_retrans|rcvd_seq_err"}[5m])) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.device }} on {{ $labels.instance }} keeps retransmitting'
          description: 'The fabric drops packets. Check the cable, and flow control on the switch.'

      - alert: OutboardRdmaCongestion
        expr: sum by (instance, device, port) (rate(outboard_rdma_port_events_total{event="rp_cnp_handled"}[5m])) > 1000
        for: 10m
        labels:
          severity: info
        annotations:
          summary: 'Congestion slows {{ $labels.device }} on {{ $labels.instance }}'
          description: 'The adapter keeps being told to send less. Look for a hot link, or a job that shares it.'
