# The `metrics.listen` address of each agent. Prometheus rereads this file when it changes.
- targets:
    - 127.0.0.1:9747
