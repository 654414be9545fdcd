# Tells a Slack channel when one of the vision team's jobs fails or hangs.
apiVersion: v1
kind: Secret
metadata:
  name: slack
  labels:
    slipway.dev/notification: vision-trouble
stringData:
  url: https://hooks.slack.example/services/YOUR/WEBHOOK/PATH
---
apiVersion: slipway.dev/v1alpha1
kind: Notification
metadata:
  name: vision-trouble
spec:
  events: [failed, stalled]
  selector:
    matchLabels:
      team: vision
  format: Slack
  urlFrom: {name: slack, key: url}
