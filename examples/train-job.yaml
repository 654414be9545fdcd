# Two nodes fit y = 3x + 2 on the shipped PyTorch runtime. Each has seen only one value of x.
# The first reports its progress, which `slipway describe line-fit` shows.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: line-fit
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    numNodes: 2
    numProcPerNode: 1
    image: pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime
    command: [torchrun, --no-python, python, -c]
    args:
      - | # python
        import json
        import os
        import ssl
        import urllib.request
        from datetime import datetime, timezone
        from pathlib import Path

        import torch
        import torch.distributed as dist


        def report(percent: int, loss: float) -> None:
            """What `update_trainjob_status` of the `kubeflow` package does."""
            env = os.environ
            if "KUBEFLOW_TRAINER_SERVER_URL" not in env:
                return
            status = {
                "lastUpdatedTime": datetime.now(timezone.utc).isoformat(),
                "progressPercentage": percent,
                "metrics": [{"name": "loss", "value": f"{loss:.4f}"}],
            }
            try:
                token = Path(env["KUBEFLOW_TRAINER_SERVER_TOKEN"]).read_text()
                trust = ssl.create_default_context(cafile=env["KUBEFLOW_TRAINER_SERVER_CA_CERT"])
                request = urllib.request.Request(
                    env["KUBEFLOW_TRAINER_SERVER_URL"],
                    json.dumps({"trainerStatus": status}).encode(),
                    {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
                )
                urllib.request.urlopen(request, timeout=5, context=trust).close()
            except OSError as error:
                print(f"progress was not reported: {error}")


        dist.init_process_group("gloo")
        rank, steps = dist.get_rank(), 100
        line = torch.nn.Linear(1, 1)
        model = torch.nn.parallel.DistributedDataParallel(line)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.tensor([1.0 if rank else -1.0])
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = (model(x) - (3 * x + 2)).square().mean()
            loss.backward()
            optimizer.step()
            if rank == 0 and step % 25 == 0:
                report(100 * step // steps, loss.item())
        print(f"rank {rank}: y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
        dist.destroy_process_group()
