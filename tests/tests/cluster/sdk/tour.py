"""Uses the kubeflow-training SDK as its guide does. Arguments: a namespace and a PyTorch image."""

import os
import sys
import time
from collections.abc import Callable

from kubeflow.training import TrainingClient

NAME = "from-function"
PODS = [f"{NAME}-master-0", f"{NAME}-worker-0"]


def train(parameters: dict[str, int]) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(parameters["start"] + dist.get_rank())
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: total {total}")
    dist.destroy_process_group()


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)
    print(what)


def main(namespace: str, image: str) -> None:
    client = TrainingClient(config_file=os.environ["KUBECONFIG"], namespace=namespace)
    client.create_job(
        name=NAME,
        train_func=train,
        parameters={"start": 10},
        base_image=image,
        num_workers=2,
        num_procs_per_worker=1,
    )
    job = client.wait_for_job_conditions(NAME, polling_interval=1, wait_timeout=480)
    assert job.status.replica_statuses["Master"].succeeded == 1, job.status
    assert client.is_job_created(NAME) and client.is_job_succeeded(NAME)
    assert not client.is_job_running(NAME) and not client.is_job_failed(NAME)

    assert [listed.metadata.name for listed in client.list_jobs()] == [NAME]
    assert sorted(client.get_job_pod_names(NAME)) == PODS

    logs, events = client.get_job_logs(NAME, verbose=True)
    assert list(logs) == PODS[:1] and "rank 0 of 2: total 21" in logs[PODS[0]], logs
    assert events[f"pytorchjob/{NAME}"], events
    logs, _ = client.get_job_logs(NAME, is_master=False, replica_type="worker", replica_index=0)
    assert list(logs) == PODS[1:] and "rank 1 of 2: total 21" in logs[PODS[1]], logs

    job = client.get_job(NAME)
    job.metadata.labels = {"reviewed": "yes"}
    job.metadata.resource_version = None  # The status may still be changing.
    job.spec.run_policy.ttl_seconds_after_finished = 3600
    client.update_job(job, NAME)
    job = client.get_job(NAME)
    assert job.metadata.labels == {"reviewed": "yes"}, job.metadata
    assert job.spec.run_policy.ttl_seconds_after_finished == 3600, job.spec
    assert client.is_job_succeeded(NAME)

    client.delete_job(NAME)
    wait_until(
        "the job and its pods are gone",
        lambda: not client.list_jobs() and not client.get_job_pod_names(NAME),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
