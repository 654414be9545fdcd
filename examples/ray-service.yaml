# A Ray Serve application on a head and one worker.
#
#   slipway submit -f examples/ray-service.yaml --wait
#   kubectl run ask --rm -i --restart=Never --image=busybox -- wget -qO- greeter-serve-svc:8000
#
# Change the greeting and submit again: the running cluster takes it on. Change RELEASE, and a new
# cluster takes the traffic once it is ready.
apiVersion: v1
kind: ConfigMap
metadata:
  name: greeter-code
data:
  greeter.py: | # python
    import os

    from ray import serve


    class Greeter:
        def reconfigure(self, config: dict[str, str]) -> None:
            self.greeting = config["greeting"]

        async def __call__(self, request: object) -> str:
            return f"{self.greeting} from release {os.environ['RELEASE']}"


    app = serve.deployment(Greeter).bind()
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: greeter
spec:
  serveConfigV2: |
    applications:
      - name: greeter
        import_path: greeter:app
        deployments:
          - name: Greeter
            num_replicas: 1
            user_config: {greeting: Hello}
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0", node-ip-address: $POD_IP}
      template: &template
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0
              env:
                - {name: RELEASE, value: "1"}
                - {name: PYTHONPATH, value: /srv/code}
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              resources:
                requests: {cpu: 200m, memory: 1Gi}
                limits: {memory: 4Gi}
              volumeMounts:
                - {name: code, mountPath: /srv/code}
          volumes:
            - {name: code, configMap: {name: greeter-code}}
    workerGroupSpecs:
      - groupName: small
        replicas: 1
        minReplicas: 1
        maxReplicas: 3
        rayStartParams: {num-cpus: "1", node-ip-address: $POD_IP}
        template: *template
