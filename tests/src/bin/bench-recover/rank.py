"""One rank of a job that trains for ever, and leaves a file in /marks once it has taken a step."""

import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

MARKS = Path("/marks")

dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
mark = MARKS / f"{rank}.{uuid.uuid4()}"
while True:
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    if not mark.exists():
        mark.touch()
    if rank == 1 and (MARKS / "crash").exists():
        (MARKS / "crash").unlink()
        raise RuntimeError("told to crash")
    # Leaves the cores to whatever is being timed.
    time.sleep(0.1)
