# KubeDL's MarsJob, on Mars 0.6: later releases have no scheduler or web service to start.
# Two workers add up the numbers from 1 to 200. The job ends with the scheduler's pod, so that is
# where the client runs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mars
---
# Mars finds its peers by listing the job's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mars
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mars
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mars}
subjects:
  - {kind: ServiceAccount, name: mars}
---
apiVersion: training.kubedl.io/v1alpha1
kind: MarsJob
metadata:
  name: sum
spec:
  cleanPodPolicy: Running
  workerMemoryTuningPolicy:
    workerCachePercentage: 10
    spillDirs: [/spill/a, /spill/b]
  marsReplicaSpecs:
    Scheduler:
      template:
        metadata:
          labels: {mars/service-type: marsscheduler}
        spec:
          serviceAccountName: mars
          containers:
            - name: mars
              image: marsproject/mars:v0.6.11
              env: &any-cgroup # Mars can read only version 1.
                - {name: MARS_USE_CGROUP_STAT, value: "0"}
                - {name: MARS_USE_PROCESS_STAT, value: "1"}
              resources:
                requests: {cpu: 10m, memory: 1Gi}
              command: [sh, -c, 'python -m mars.deploy.kubernetes.scheduler & exec python -c "$0"']
              args:
                - | # python
                  import contextlib
                  import json
                  import os
                  import socket
                  import time

                  import mars.remote
                  import mars.tensor
                  from mars.session import new_session

                  web = json.loads(os.environ["MARS_CLUSTER_DETAIL"])["cluster"]["webservice"][0]
                  while True:
                      with contextlib.suppress(OSError):
                          session = new_session(f"http://{web}").as_default()
                          break
                      time.sleep(1)
                  while session.count_workers() < 2:
                      time.sleep(1)


                  def place(part: int) -> str:
                      time.sleep(1)  # Keeps one worker from taking every part.
                      return socket.gethostname()


                  print("total", mars.tensor.arange(1, 201, chunk_size=25).sum().execute().fetch())
                  parts = mars.remote.ExecutableTuple(mars.remote.spawn(place, i) for i in range(8))
                  print("parts came from", ", ".join(sorted(set(parts.execute().fetch()))))
    WebService:
      template:
        metadata:
          labels: {mars/service-type: marswebservice}
        spec:
          serviceAccountName: mars
          terminationGracePeriodSeconds: 1
          containers:
            - name: mars
              image: marsproject/mars:v0.6.11
              env: *any-cgroup
              resources:
                requests: {cpu: 10m, memory: 256Mi}
              command:
                - python
                - -c
                - | # python
                  import runpy

                  import gevent.monkey

                  # Mars does this too, but too late for today's urllib3.
                  gevent.monkey.patch_all(thread=False, select=False)
                  runpy.run_module("mars.deploy.kubernetes.web", run_name="__main__")
    Worker:
      replicas: 2
      template:
        metadata:
          labels: {mars/service-type: marsworker}
        spec:
          serviceAccountName: mars
          terminationGracePeriodSeconds: 1
          containers:
            - name: mars
              image: marsproject/mars:v0.6.11
              env: *any-cgroup
              # Mars is told these, with the cores rounded up.
              resources:
                requests: {cpu: 10m, memory: 2Gi}
              command: [python, -m, mars.deploy.kubernetes.worker, --net-procs=1]
