# KubeDL's XDLJob. XDL itself is not published as a package, so these pods train nothing:
# each greets every peer at its address in XDL_CONFIG, and waits to be greeted by all.
apiVersion: training.kubedl.io/v1alpha1
kind: XDLJob
metadata:
  name: greet
spec:
  cleanPodPolicy: None
  xdlReplicaSpecs:
    Scheduler:
      template: &template
        spec:
          containers:
            - name: xdl
              image: python:3.13
              command:
                - python
                - -c
                - | # python
                  import json
                  import os
                  import socket
                  import time

                  cluster = json.loads(os.environ["XDL_CONFIG"])["cluster"]
                  role, index = os.environ["TASK_NAME"], int(os.environ["TASK_INDEX"])
                  own = cluster[role][index]
                  server = socket.create_server(("", int(own.split(":")[1])))

                  peers = [peer for addresses in cluster.values() for peer in addresses if peer != own]
                  for peer in peers:
                      host, port = peer.split(":")
                      while True:
                          try:
                              with socket.create_connection((host, int(port)), 5) as connection:
                                  connection.sendall(f"{role}-{index}".encode())
                              break
                          except OSError:
                              time.sleep(0.5)

                  names = sorted(server.accept()[0].makefile().read() for _ in peers)
                  print(f"greeted by {', '.join(names)}")
    PS:
      template: *template
    Worker:
      replicas: 2
      template: *template
