# Scrapes the daemon on this machine. For a fleet, list every node, or use service discovery.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gradwatch
    static_configs:
      - targets: ["127.0.0.1:19470"]
