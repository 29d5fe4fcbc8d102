# `promtool test rules alerts.test.yml`. Each alert is quiet at first, and then fires for `bad` alone.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: up{job="outboard", instance="bad"}
        values: 1 1 0x10
      - series: up{job="outboard", instance="good"}
        values: 1 0 1x10
      - series: up{job="other", instance="other"}
        values: 0x12
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboardAgentDown
      - eval_time: 4m
        alertname: OutboardAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: outboard}
            exp_annotations:
              summary: 'bad cannot be scraped'
              description: 'Jobs on this host cannot offload. Look at `journalctl -u outboard-agent` on its DPU.'

  - interval: 1m
    input_series:
      - series: outboard_progress_up{instance="bad"}
        values: 1 1 0x10
      - series: outboard_progress_up{instance="good"}
        values: 1 0 1x10
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboardProgressStuck
      - eval_time: 4m
        alertname: OutboardProgressStuck
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 'The progress thread of bad is stuck'
              description: 'No collective moves on this host. Restart the agent.'

  - interval: 1m
    input_series:
      - series: outboard_team_failures_total{instance="bad", kind="rank_died"}
        values: 0 0 0 1x10
      - series: outboard_team_failures_total{instance="good", kind="aborted"}
        values: 0+1x12
      - series: outboard_team_failures_total{instance="good", kind="timeout"}
        values: 4x12
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboardTeamFailed
      - eval_time: 4m
        alertname: OutboardTeamFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, kind: rank_died}
            exp_annotations:
              summary: 'A team failed on bad: rank_died'
              description: '`outboard status` names the job and the culprit.'

  - interval: 1m
    input_series:
      - series: outboard_oldest_operation_seconds{instance="bad"}
        values: 0+60x10
      - series: outboard_oldest_operation_seconds{instance="good"}
        values: 20x10
    alert_rule_test:
      - eval_time: 5m
        alertname: OutboardOperationStalled
      - eval_time: 6m
        alertname: OutboardOperationStalled
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'A collective on bad has been open for over 5 minutes'
              description: '`outboard status` says whom it waits for.'

  - interval: 1m
    input_series:
      - series: outboard_rank_late_seconds_total{instance="bad", job_name="train", rank="7"}
        values: 0+30x20
      - series: outboard_rank_late_seconds_total{instance="good", job_name="train", rank="8"}
        values: 0+3x20
    alert_rule_test:
      - eval_time: 10m
        alertname: OutboardStraggler
      - eval_time: 16m
        alertname: OutboardStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, job_name: train, rank: '7'}
            exp_annotations:
              summary: 'Job train waits for rank 7 on bad'
              description: 'The other ranks wait for it over a quarter of the time. Check that host''s load, clocks and storage.'

  - interval: 1m
    input_series:
      - series: outboard_teams{instance="bad"}
        values: 95x10
      - series: outboard_teams_limit{instance="bad"}
        values: 100x10
      - series: outboard_teams{instance="good"}
        values: 50x10
      - series: outboard_teams_limit{instance="good"}
        values: 100x10
    alert_rule_test:
      - eval_time: 4m
        alertname: OutboardPoolNearlyFull
      - eval_time: 6m
        alertname: OutboardPoolNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'bad has little room for more teams'
              description: 'New teams will be refused. Raise `pool` in the agent''s config.'

  - interval: 1m
    input_series:
      - series: outboard_refusals_total{instance="bad"}
        values: 0 0 0 2x10
      - series: outboard_draining{instance="bad"}
        values: 0x12
      - series: outboard_refusals_total{instance="good"}
        values: 0 0 0 2x10
      - series: outboard_draining{instance="good"}
        values: 0 0 1x10
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboardRefusingJobs
      - eval_time: 4m
        alertname: OutboardRefusingJobs
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'bad refuses clients or teams'
              description: 'Its log gives the reason under "refused a client".'

  - interval: 1m
    input_series:
      - series: outboard_rdma_port_events_total{instance="bad", device="mlx5_2", port="1", event="packet_seq_err"}
        values: 0+6000x20
      - series: outboard_rdma_port_events_total{instance="good", device="mlx5_2", port="1", event="port_xmit_data"}
        values: 0+6000x20
    alert_rule_test:
      - eval_time: 10m
        alertname: OutboardRdmaRetransmits
      - eval_time: 16m
        alertname: OutboardRdmaRetransmits
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: mlx5_2, port: '1'}
            exp_annotations:
              summary: 'mlx5_2 on bad keeps retransmitting'
              description: 'The fabric drops packets. Check the cable, and flow control on the switch.'

  - interval: 1m
    input_series:
      - series: outboard_rdma_port_events_total{instance="bad", device="mlx5_2", port="1", event="rp_cnp_handled"}
        values: 0+600000x20
      - series: outboard_rdma_port_events_total{instance="good", device="mlx5_2", port="1", event="rp_cnp_handled"}
        values: 0+600x20
    alert_rule_test:
      - eval_time: 10m
        alertname: OutboardRdmaCongestion
      - eval_time: 16m
        alertname: OutboardRdmaCongestion
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, device: mlx5_2, port: '1'}
            exp_annotations:
              summary: 'Congestion slows mlx5_2 on bad'
              description: 'The adapter keeps being told to send less. Look for a hot link, or a job that shares it.'
