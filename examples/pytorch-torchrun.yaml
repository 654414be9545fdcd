# torchrun needs no flags. Two pods start two processes each, and the four add up their ranks.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ranks
data:
  ranks.py: | # python
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    # One write, since the pod's processes share its log.
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: total {total}\n", end="")
    dist.destroy_process_group()
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ranks
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime
              command: [torchrun, /scripts/ranks.py]
              volumeMounts:
                - {name: scripts, mountPath: /scripts}
          volumes:
            - {name: scripts, configMap: {name: ranks}}
    Worker: *replica
