# Three workers fit the line y = 3x + 2, and go on as long as two are left. While it runs, try
#   kubectl delete pod elastic-worker-2
# Worker 0 hosts the rendezvous, so losing that one makes all start again.
apiVersion: v1
kind: ConfigMap
metadata:
  name: elastic
data:
  train.py: | # python
    import time
    from pathlib import Path

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    line = torch.nn.Linear(1, 1)

    # torchrun restarts this script whenever a worker comes or goes. Whoever got furthest leads.
    saved, draft = Path("/tmp/state.pt"), Path("/tmp/draft.pt")
    own = torch.load(saved) if saved.exists() else (0, line.state_dict())
    states = [own] * dist.get_world_size()
    dist.all_gather_object(states, own)
    done, weights = max(states, key=lambda state: state[0])
    line.load_state_dict(weights)

    model = torch.nn.parallel.DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(done + 1, 301):
        x = torch.randn(16, 1)
        optimizer.zero_grad()
        (model(x) - (3 * x + 2)).square().mean().backward()
        optimizer.step()
        torch.save((step, line.state_dict()), draft)
        draft.replace(saved)
        if step % 10 == 0:
            print(f"step {step} with {len(states)} workers")
        time.sleep(0.1)  # Leaves time to take a worker away.

    print(f"y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
    dist.destroy_process_group()
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: elastic
spec:
  nprocPerNode: "1"
  elasticPolicy:
    minReplicas: 2
    maxReplicas: 3
    maxRestarts: 10
    rdzvConf:
      - {key: last_call_timeout, value: "10"}
  pytorchReplicaSpecs:
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime
              command: [torchrun, /scripts/train.py]
              env:
                - {name: OMP_NUM_THREADS, value: "1"}
              volumeMounts:
                - {name: scripts, mountPath: /scripts}
          volumes:
            - {name: scripts, configMap: {name: elastic}}
