# KubeDL's PyTorchJob. Two pods fit the line y = 3x + 2, though each sees only one point of it.
apiVersion: training.kubedl.io/v1alpha1
kind: PyTorchJob
metadata:
  name: line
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
              command:
                - python
                - -u
                - -c
                - | # python
                  import torch
                  import torch.distributed as dist

                  # MASTER_ADDR is `localhost` on the master and the master's Service elsewhere.
                  dist.init_process_group("gloo")
                  x = torch.tensor([[dist.get_rank() * 2.0 - 1]])

                  line = torch.nn.Linear(1, 1)
                  model = torch.nn.parallel.DistributedDataParallel(line)
                  optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                  for _ in range(60):
                      optimizer.zero_grad()
                      (model(x) - (3 * x + 2)).square().mean().backward()
                      optimizer.step()

                  print(f"y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
                  dist.destroy_process_group()
    Worker: *replica
