# Three jobs for the queues in queues.yaml. The first fills team-a's quota, the second borrows
# team-b's, and the third waits. Submit one in team-b, and the second gives way.
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata: {name: first, namespace: team-a}
spec:
  runPolicy: {activeDeadlineSeconds: 3600}
  jaxReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: jax
              image: busybox
              imagePullPolicy: IfNotPresent
              command: [sh, -c, "trap exit TERM; sleep 1800 & wait"]
              resources: {requests: {cpu: 250m}}
---
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata: {name: second, namespace: team-a}
spec:
  runPolicy: {activeDeadlineSeconds: 3600}
  jaxReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: jax
              image: busybox
              imagePullPolicy: IfNotPresent
              command: [sh, -c, "trap exit TERM; sleep 1800 & wait"]
              resources: {requests: {cpu: 250m}}
---
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata: {name: third, namespace: team-a}
spec:
  jaxReplicaSpecs:
    Worker:
      replicas: 1
      template:
        spec:
          containers:
            - name: jax
              image: busybox
              imagePullPolicy: IfNotPresent
              command: [sh, -c, "trap exit TERM; sleep 1800 & wait"]
              resources: {requests: {cpu: 500m}}
