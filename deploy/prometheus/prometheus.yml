# A whole config for Prometheus. To add outboard to an existing one, copy the rule file and the job.
global:
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard know the job by this name.
  - job_name: outboard
    scrape_interval: 15s
    # An agent takes 3 seconds to find that its progress thread is stuck.
    scrape_timeout: 10s
    file_sd_configs:
      - files: [agents.yml]
