# KubeDL's ElasticDLJob. ElasticDL itself no longer installs with pip alone, so this master only
# acts like one: it looks itself up by name, starts two workers, and adds up what they send it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: elasticdl
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: elasticdl
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: elasticdl
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: elasticdl}
subjects:
  - {kind: ServiceAccount, name: elasticdl}
---
apiVersion: training.kubedl.io/v1alpha1
kind: ElasticDLJob
metadata:
  name: tally
spec:
  elasticdlReplicaSpecs:
    Master:
      template:
        spec:
          serviceAccountName: elasticdl
          containers:
            - name: elasticdl
              image: python:3.13
              env:
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              command:
                - python
                - -c
                - | # python
                  import json
                  import os
                  import socket
                  import ssl
                  from pathlib import Path
                  from typing import Any
                  from urllib.request import Request, urlopen

                  account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
                  namespace, token = ((account / name).read_text() for name in ["namespace", "token"])
                  trust = ssl.create_default_context(cafile=account / "ca.crt")
                  trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Few clusters' certificates pass it.


                  def pods(path: str, body: object = None) -> dict[str, Any]:
                      url = f"https://kubernetes.default.svc/api/v1/namespaces/{namespace}/pods{path}"
                      headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
                      data = json.dumps(body).encode() if body else None
                      return dict(json.load(urlopen(Request(url, data, headers), context=trust)))


                  master = pods("/elasticdl-tally-master")
                  owner = {"apiVersion": "v1", "kind": "Pod"}
                  owner |= {key: master["metadata"][key] for key in ["name", "uid"]}
                  image = master["spec"]["containers"][0]["image"]
                  address = (os.environ["POD_IP"], 11111)
                  server = socket.create_server(address)

                  for index in range(2):
                      total = f"str(sum(range({index + 1}, 201, 2))).encode()"
                      script = f"import socket; socket.create_connection({address}).sendall({total})"
                      worker = {"name": "worker", "image": image, "command": ["python", "-c", script]}
                      metadata = {"generateName": "elasticdl-tally-worker-", "ownerReferences": [owner]}
                      spec = {"restartPolicy": "OnFailure", "containers": [worker]}
                      pods("", {"metadata": metadata, "spec": spec})

                  parts = sorted(int(server.accept()[0].makefile().read()) for _ in range(2))
                  print(f"the workers sent {parts}, total {sum(parts)}")
