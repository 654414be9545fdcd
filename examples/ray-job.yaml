# Estimates pi with Ray tasks on two workers, and deletes the cluster afterwards.
#
#   slipway submit -f examples/ray-job.yaml --wait
#   slipway logs darts --replica driver
apiVersion: v1
kind: ConfigMap
metadata:
  name: darts-code
data:
  darts.py: | # python
    import os
    import random
    import socket
    import time

    import ray

    THROWS = int(os.environ["THROWS"])
    ROUNDS = 8


    def throw(seed: int) -> tuple[str, int]:
        darts = random.Random(seed)
        hits = sum(darts.random() ** 2 + darts.random() ** 2 < 1 for _ in range(THROWS))
        return socket.gethostname(), hits


    ray.init()
    while ray.cluster_resources().get("CPU", 0) < 2:
        time.sleep(1)
    task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(throw)
    results = ray.get([task.remote(seed) for seed in range(ROUNDS)])
    pi = 4 * sum(hits for _, hits in results) / (ROUNDS * THROWS)
    print(f"pi = {pi:.2f}, from {len({host for host, _ in results})} workers")
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: darts
spec:
  entrypoint: python /srv/code/darts.py
  runtimeEnvYAML: |
    env_vars: {THROWS: "500000"}
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0", node-ip-address: $POD_IP}
      template: &template
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0
              env:
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              resources:
                requests: {cpu: 200m, memory: 1Gi}
                limits: {memory: 4Gi}
              volumeMounts:
                - {name: code, mountPath: /srv/code}
          volumes:
            - {name: code, configMap: {name: darts-code}}
    workerGroupSpecs:
      - groupName: small
        replicas: 2
        rayStartParams: {num-cpus: "1", node-ip-address: $POD_IP}
        template: *template
