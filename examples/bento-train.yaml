# Trains a model, makes a bento of it, and puts that on a file server for bento-request.yaml.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train-iris
spec:
  pytorchReplicaSpecs:
    Master:
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: python:3.11-slim
              workingDir: /tmp/iris
              command:
                - sh
                - -ec
                - |
                  pip install uv
                  uv pip install --system bentoml==1.4.40 scikit-learn==1.9.1
                  cp /code/service.py .
                  python /code/train.py
              env:
                - {name: BENTOML_DO_NOT_TRACK, value: "True"}
              volumeMounts:
                - {name: code, mountPath: /code}
          volumes:
            - name: code
              configMap: {name: iris}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: iris
data:
  train.py: | # python
    from pathlib import Path
    from urllib.request import Request, urlopen

    import bentoml
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=500).fit(*load_iris(return_X_y=True))
    bentoml.sklearn.save_model("iris", model)
    bento = bentoml.bentos.build("service:Iris", version="v1")
    archive = Path(bento.export("/tmp/iris.bento")).read_bytes()
    urlopen(Request("http://shelf/iris.bento", archive, method="PUT"))
  service.py: | # python
    import bentoml

    # A sandbox has no route to a package index, so there is no apt step and nothing is locked.
    image = bentoml.images.Image(
        base_image="python:3.11-slim", distro="none", lock_python_packages=False
    ).python_packages("scikit-learn==1.9.1")


    @bentoml.service(name="iris", image=image)
    class Iris:
        stored = bentoml.models.BentoModel("iris:latest")

        def __init__(self) -> None:
            self.model = bentoml.sklearn.load_model(self.stored)

        @bentoml.api
        def predict(self, flowers: list[list[float]]) -> list[int]:
            return [int(species) for species in self.model.predict(flowers)]
---
# Stands in for your bucket.
apiVersion: v1
kind: Pod
metadata:
  name: shelf
  labels: {app: shelf}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shelf
      image: python:3.11-slim
      workingDir: /tmp
      command:
        - python
        - -c
        - | # python
          from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
          from pathlib import Path


          class Shelf(SimpleHTTPRequestHandler):
              def do_PUT(self) -> None:
                  content = self.rfile.read(int(self.headers["Content-Length"]))
                  Path(self.translate_path(self.path)).write_bytes(content)
                  self.send_response(201)
                  self.end_headers()


          ThreadingHTTPServer(("", 80), Shelf).serve_forever()
---
apiVersion: v1
kind: Service
metadata:
  name: shelf
spec:
  # Fixed, because a sandbox's builder runs outside the cluster's DNS.
  clusterIP: 10.96.0.80
  selector: {app: shelf}
  ports:
    - port: 80
