# Packs the bento that bento-train.yaml has made into an image.
apiVersion: resources.yatai.ai/v1alpha1
kind: BentoRequest
metadata:
  name: iris
spec:
  bentoTag: iris:v1
  downloadUrl: http://10.96.0.80/iris.bento
