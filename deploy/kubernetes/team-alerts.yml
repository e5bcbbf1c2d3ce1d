# A team's own route. Apply it in the namespace of the team's jobs: the Prometheus Operator gives it
# only the alerts whose `namespace` label is that namespace.
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: gradwatch
  labels: {} # Those that your Alertmanager's alertmanagerConfigSelector asks for.
spec:
  route:
    receiver: team
    matchers: [{ name: training_job, matchType: "=~", value: ".+" }]
    groupBy: [training_job] # One notification for each job, however many nodes it has.
    groupWait: 15s # So that the culprit's node has been heard.
  inhibitRules:
    # A node that only received the fault is not worth a line beside the one that names it.
    - sourceMatch: [{ name: rank, matchType: "=~", value: ".+" }]
      targetMatch:
        - { name: rank, matchType: "!~", value: ".+" }
        - { name: kind, matchType: "=~", value: ".+" }
      equal: [training_job, kind, severity]
  receivers:
    - name: team
      webhookConfigs:
        - urlSecret: { name: team-webhook, key: url }
          sendResolved: false # An alert also ends when its job dies, which is no recovery.
