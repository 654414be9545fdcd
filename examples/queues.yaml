# Two teams that share one CPU. Each lends what it does not use, and takes it back when it needs it.
#
#   kubectl apply -f examples/queues.yaml -f examples/queued-jobs.yaml
#   slipway queues -A
apiVersion: v1
kind: Namespace
metadata: {name: team-a}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-b}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: urgent}
value: 1000
---
apiVersion: slipway.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec:
  namespaces: [team-a]
  pool: lab
  quota: {cpu: 500m}
  preemption: {withinQueue: true}
---
apiVersion: slipway.dev/v1alpha1
kind: Queue
metadata: {name: product}
spec:
  namespaces: [team-b]
  pool: lab
  quota: {cpu: 500m}
  budgets:
    - {resource: cpu, hours: 10, period: week, suspendRunning: true}
