global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: octavo  # OctavoDown looks for this name
    static_configs:
      - targets: ["127.0.0.1:8000"]  # each scheduler's HTTP port
    # With --admin-key:
    # authorization: {credentials_file: /run/secrets/octavo-admin-key}
