# Two pods train one model of handwritten digits together, each on half of the data.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime
              env:
                - name: OMP_NUM_THREADS
                  value: "1"
              command:
                - python
                - -c
                - | # python
                  import importlib.util
                  import subprocess

                  import torch
                  import torch.distributed as dist
                  from torch import nn

                  # The data set ships with scikit-learn, which the public image lacks.
                  if not importlib.util.find_spec("sklearn"):
                      install = ["pip", "install", "--quiet", "--break-system-packages"]
                      subprocess.run([*install, "scikit-learn"], check=True)
                  from sklearn.datasets import load_digits

                  # Reads MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE.
                  dist.init_process_group("gloo")
                  rank, size = dist.get_rank(), dist.get_world_size()

                  digits = load_digits()
                  x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
                  test_x, test_y = x[1600:], y[1600:]
                  own_x, own_y = x[rank:1600:size], y[rank:1600:size]
                  print(f"rank {rank} of {size} trains on {len(own_x)} images")

                  torch.manual_seed(rank)
                  layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
                  model = nn.parallel.DistributedDataParallel(layers)
                  optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

                  for epoch in range(1, 11):
                      batches = torch.randperm(len(own_x)).split(32)
                      total = torch.zeros(1)
                      for batch in batches:
                          loss = nn.functional.cross_entropy(model(own_x[batch]), own_y[batch])
                          optimizer.zero_grad()
                          loss.backward()
                          optimizer.step()
                          total += loss.detach()
                      dist.all_reduce(total)
                      print(f"epoch {epoch:2} loss {total.item() / size / len(batches):.4f}")

                  weights = nn.utils.parameters_to_vector(model.parameters()).detach()
                  gathered = [torch.empty_like(weights) for _ in range(size)]
                  dist.all_gather(gathered, weights)
                  assert all(torch.equal(weights, other) for other in gathered)
                  print(f"all {size} ranks hold the same {len(weights)} weights")

                  accuracy = (layers(test_x).argmax(1) == test_y).float().mean()
                  print(f"accuracy {accuracy:.3f} on {len(test_x)} unseen images")
                  dist.destroy_process_group()
    Worker: *replica
