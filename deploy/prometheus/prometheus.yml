# Scrapes the daemon on this machine. For a fleet, list every node, or use service discovery.
global:
  scrape_interval: 5s # With Alertmanager's wait, a page then takes under 15 s.
  evaluation_interval: 15s

rule_files:
  - alerts.yml
  - recording.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: gradwatch # The rules and the dashboards know the daemons by this name.
    static_configs:
      - targets: ["127.0.0.1:19470"]
