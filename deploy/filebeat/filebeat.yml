# Ships the agent's log from the journal. The agent needs `log_format = "json"`.
filebeat.inputs:
  - type: journald
    id: outboard-agent
    # This includes what systemd says about the agent: its crashes, its restarts and its watchdog.
    units:
      - outboard-agent.service
    parsers:
      - ndjson:
          # The fields are in Elastic Common Schema already, so they replace Filebeat's own.
          target: ""
          overwrite_keys: true
          expand_keys: true
          # The lines of systemd, and those of a panic, are plain text. They are shipped as they are.
          ignore_decoding_error: true

processors:
  - add_host_metadata: {}

output.elasticsearch:
  hosts: ["${ELASTICSEARCH_URL}"]
  api_key: "${ELASTICSEARCH_API_KEY}"
