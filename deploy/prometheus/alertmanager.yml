# One notification for each failure, however many nodes the job has. Critical incidents wake someone
# at once, and warnings go to a chat.
route:
  receiver: chat
  group_by: [owner, training_job, attempt]
  group_wait: 40s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    - matchers: ['severity = "critical"']
      receiver: on-call
      # Longer than a scrape and an evaluation, so that the origin's node has been heard.
      group_wait: 7s
      group_interval: 5s
    # Alerts about the daemons themselves.
    - matchers: ['training_job = ""']
      group_by: [alertname]

inhibit_rules:
  # A node that only received the fault is not worth a line beside the one that names it.
  - source_matchers: ['rank != ""']
    target_matchers: ['rank = ""', 'kind != ""']
    equal: [owner, training_job, attempt, kind, severity]
  # Nor are the ranks that fail because another has.
  - source_matchers: ['rank != ""', 'kind =~ "crash|rank_lost"', 'severity = "critical"']
    target_matchers: ['rank = ""', 'kind =~ "crash|rank_lost"']
    equal: [owner, training_job, attempt]
  # An incident that has escalated.
  - source_matchers: ['severity = "critical"']
    target_matchers: ['severity = "warning"', 'kind != ""']
    equal: [owner, training_job, attempt, kind]

# Put your pager and your chat in place of these. `summary` names the origin and the checkpoint, and
# `details` is the command that explains the incident:
#   text: "{{ range .Alerts }}{{ .Annotations.summary }}\n{{ .Annotations.details }}\n{{ end }}"
receivers:
  - name: on-call
    webhook_configs:
      - url: http://127.0.0.1:5001/
        # An alert also ends when its job dies, which is no recovery.
        send_resolved: false
        max_alerts: 20
  - name: chat
    webhook_configs:
      - url: http://127.0.0.1:5001/warnings
        send_resolved: false
        max_alerts: 20
