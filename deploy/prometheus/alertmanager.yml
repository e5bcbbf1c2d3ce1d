# One notification for each job, however many nodes it has and whether they push or are scraped.
route:
  receiver: on-call
  group_by: [training_job]
  # Longer than a scrape and an evaluation, so that the culprit's node has been heard.
  group_wait: 40s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # Alerts about the daemons themselves.
    - matchers: ['training_job = ""']
      group_by: [alertname]

inhibit_rules:
  # A node that only received the fault is not worth a line beside the one that names it.
  - source_matchers: ['rank != ""']
    target_matchers: ['rank = ""', 'kind != ""']
    equal: [training_job, kind, severity]
  # An incident that has escalated.
  - source_matchers: ['severity = "critical"']
    target_matchers: ['severity = "warning"', 'kind != ""']
    equal: [training_job, kind]

receivers:
  - name: on-call
    # Replace this with your pager or chat. Each alert's `summary` names the culprit:
    #   text: "{{ range .Alerts }}{{ .Annotations.summary }}\n{{ end }}"
    webhook_configs:
      - url: http://127.0.0.1:5001/
        # An alert also ends when its job dies, which is no recovery.
        send_resolved: false
        max_alerts: 20
