# Trains a model, builds its image and serves it. Each step waits for the one before.
#
#   slipway sandbox up --with bentoml
#   slipway sandbox exec -- slipway submit -f examples/train-to-serve.yaml --wait --timeout=20m
#
# docs/lineage.md asks it for a prediction, and traces that back to this job.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train-species
spec:
  pytorchReplicaSpecs:
    Master:
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: python:3.11-slim
              workingDir: /tmp/species
              command:
                - sh
                - -ec
                - |
                  pip install uv
                  uv pip install --system bentoml==1.4.40 scikit-learn==1.9.1
                  cp /code/service.py /code/app.py .
                  python /code/train.py
              env:
                - {name: BENTOML_DO_NOT_TRACK, value: "True"}
              volumeMounts:
                - {name: code, mountPath: /code}
          volumes:
            - name: code
              configMap: {name: species}
---
apiVersion: resources.yatai.ai/v1alpha1
kind: BentoRequest
metadata:
  name: build-species
  annotations:
    slipway.dev/after: train-species
spec:
  bentoTag: species:v1
  downloadUrl: http://10.96.0.81/species.tar
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: species
  annotations:
    slipway.dev/after: build-species
spec:
  serveConfigV2: |
    applications:
      - name: species
        import_path: app:app
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "1", node-ip-address: $POD_IP}
      template:
        spec:
          containers:
            - name: ray
              # The builder's registry, the request's namespace and the bento's tag.
              image: registry.example.com/yatai-bentos/default:yatai.species.v1
              imagePullPolicy: Always
              env:
                - {name: PYTHONPATH, value: /home/bentoml/bento/src}
                - {name: BENTOML_DO_NOT_TRACK, value: "True"}
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              resources:
                requests: {cpu: 200m, memory: 1Gi}
                limits: {memory: 4Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: species
data:
  train.py: | # python
    import os
    from pathlib import Path
    from urllib.request import Request, urlopen

    import bentoml
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=500).fit(*load_iris(return_X_y=True))
    bentoml.sklearn.save_model("species", model, labels={"job": os.environ["SLIPWAY_JOB_UID"]})
    bento = bentoml.bentos.build("service:Species", version="v1")
    archive = Path(bento.export("/tmp/species.tar")).read_bytes()
    urlopen(Request("http://bucket/species.tar", archive, method="PUT"))
  service.py: | # python
    import bentoml

    # A sandbox has no route to a package index, so there is no apt step and nothing is locked.
    image = bentoml.images.Image(
        base_image="python:3.11-slim", distro="none", lock_python_packages=False
    ).python_packages("scikit-learn==1.9.1", "ray[serve]==2.61.0")


    @bentoml.service(name="species", image=image)
    class Species:
        stored = bentoml.models.BentoModel("species:latest")

        def __init__(self) -> None:
            self.model = bentoml.sklearn.load_model(self.stored)

        @bentoml.api
        def predict(self, flowers: list[list[float]]) -> list[int]:
            return [int(species) for species in self.model.predict(flowers)]
  app.py: | # python
    import bentoml
    from ray import serve
    from starlette.requests import Request


    class Predictor:
        def __init__(self) -> None:
            self.service = bentoml.load("/home/bentoml/bento")()

        async def __call__(self, request: Request) -> object:
            return self.service.predict(await request.json())


    app = serve.deployment(Predictor).bind()
---
# Stands in for your bucket.
apiVersion: v1
kind: Pod
metadata:
  name: bucket
  labels: {app: bucket}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: bucket
      image: python:3.11-slim
      workingDir: /tmp
      command:
        - python
        - -c
        - | # python
          from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
          from pathlib import Path


          class Bucket(SimpleHTTPRequestHandler):
              def do_PUT(self) -> None:
                  content = self.rfile.read(int(self.headers["Content-Length"]))
                  Path(self.translate_path(self.path)).write_bytes(content)
                  self.send_response(201)
                  self.end_headers()


          ThreadingHTTPServer(("", 80), Bucket).serve_forever()
---
apiVersion: v1
kind: Service
metadata:
  name: bucket
spec:
  # Fixed, because a sandbox's builder runs outside the cluster's DNS.
  clusterIP: 10.96.0.81
  selector: {app: bucket}
  ports:
    - port: 80
