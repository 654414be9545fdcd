"""Submits a PyTorchJob from typed models, and follows it to its end.

pip install ./sdk/python
SLIPWAY_URL=https://slipway.example.com python examples/submit.py
"""

import slipway
from slipway import models

PROGRAM = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has the sum {total.item()}")
dist.destroy_process_group()
"""

container = models.Container(
    name="pytorch",
    image="pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime",
    command=["python", "-c", PROGRAM],
)
replica = models.ReplicaSpec(
    replicas=1,
    restart_policy="Never",
    template=models.PodTemplate(spec=models.PodSpec(containers=[container])),
)
manifest = models.KubeflowPyTorchJob(
    metadata=models.ObjectMeta(generate_name="all-reduce-", labels={"team": "vision"}),
    spec=models.KubeflowPyTorchJobSpec(
        pytorch_replica_specs={"Master": replica, "Worker": replica},
        run_policy=models.RunPolicy(active_deadline_seconds=900),
    ),
)

with slipway.Client() as client:
    job = client.submit(manifest)
    for event in client.events(job, follow=True):
        print(event.data.sequence, event.type, event.data.message)
    client.wait(job)  # Raises JobFailed, with the likely cause, unless it succeeded.
    for log in client.logs(job, "master-0"):
        print(log.text, end="")
    for past in client.history(label_selector="team=vision"):
        print(past.name, past.phase)
