# Ships the agent's log from the journal. The agent needs `log_format = "json"`.
filebeat.inputs:
  - type: journald
    id: outboard-agent
    include_matches.match:
      - _SYSTEMD_UNIT=outboard-agent.service
    parsers:
      - ndjson:
          # The fields are in Elastic Common Schema already, so they replace Filebeat's own.
          target: ""
          overwrite_keys: true
          expand_keys: true
          add_error_key: true

processors:
  - add_host_metadata: {}

output.elasticsearch:
  hosts: ["${ELASTICSEARCH_URL}"]
  api_key: "${ELASTICSEARCH_API_KEY}"
