# A batch Job and a Deployment under the queue `product` of queues.yaml. They name the queue because they
# ask only for CPU; work that asks for a GPU is held with no label.
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenize
  namespace: team-b
  labels: {slipway.dev/queue: product}
spec:
  parallelism: 2
  completions: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: tokenize
          image: busybox
          command: [sleep, "5"]
          resources:
            requests: {cpu: 100m}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embed
  namespace: team-b
  labels: {slipway.dev/queue: product}
spec:
  replicas: 2
  selector:
    matchLabels: {app: embed}
  template:
    metadata:
      labels: {app: embed}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: embed
          image: busybox
          command: [sleep, "3600"]
          resources:
            requests: {cpu: 100m}
