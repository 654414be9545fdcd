# A job that may never be retried still outlives an eviction, and resumes from its checkpoint.
# While it runs, drain its node or try
#   kubectl delete pod resume-worker-0
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: resume
spec:
  runPolicy:
    backoffLimit: 0
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          terminationGracePeriodSeconds: 2
          volumes:
            # On a cluster of several nodes, use a claim that all of them can mount.
            - name: checkpoints
              hostPath: {path: /run/checkpoints, type: DirectoryOrCreate}
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
              env:
                - {name: OMP_NUM_THREADS, value: "1"}
                - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
              command:
                - python
                - -c
                - | # python
                  import os
                  import time
                  from pathlib import Path

                  import torch
                  import torch.distributed as dist

                  dist.init_process_group("gloo")
                  line, done = torch.nn.Linear(1, 1), 0

                  checkpoint = Path("/checkpoints", os.environ["NAMESPACE"] + ".pt")
                  attempt = int(os.environ["SLIPWAY_ATTEMPT"])
                  if checkpoint.exists():
                      done, weights = torch.load(checkpoint)
                      line.load_state_dict(weights)
                  print(f"attempt {attempt} starts after step {done}")

                  model = torch.nn.parallel.DistributedDataParallel(line)
                  sgd = torch.optim.SGD(model.parameters(), lr=0.05)
                  for step in range(done + 1, 201):
                      x = torch.randn(8, 1)
                      torch.nn.functional.mse_loss(model(x), 5 * x + 1).backward()
                      sgd.step()
                      sgd.zero_grad()
                      if step % 10 == 0 and dist.get_rank() == 0:
                          draft = checkpoint.with_suffix(".draft")
                          torch.save((step, line.state_dict()), draft)
                          draft.replace(checkpoint)
                          print(f"saved step {step}")
                      time.sleep(0.1)  # Leaves time to take a pod away.

                  dist.destroy_process_group()
                  print(f"slope {line.weight.item():.2f}, intercept {line.bias.item():.2f}")
    Worker: *replica
