"""Uses the `kubeflow` SDK as its guide does.

Arguments: `torch` or `mpi`, a namespace, an image, and a directory that every node has.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kubeflow.trainer import CustomTrainer, KubernetesBackendConfig, TrainerClient, options

TIMEOUT = 400


def train(start: int) -> None:
    import os
    import time

    import torch
    import torch.distributed as dist
    from kubeflow.trainer import update_trainjob_status

    dist.init_process_group("gloo")
    attempt, total = int(os.environ["SLIPWAY_ATTEMPT"]), torch.tensor(start + dist.get_rank())
    dist.all_reduce(total)
    print(f"attempt {attempt}, rank {dist.get_rank()} of {dist.get_world_size()}: total {total}")
    if dist.get_rank() == 0:
        assert update_trainjob_status(40 * attempt, 60, {"total": total.item()})
    stop = torch.tensor(0)
    while not stop:
        time.sleep(0.2)
        stop = torch.tensor(int(os.path.exists("/data/stop")))
        dist.all_reduce(stop)
    dist.destroy_process_group()


def report_for(other: str) -> None:
    import os

    from kubeflow.trainer import update_trainjob_status

    before, _ = os.environ["KUBEFLOW_TRAINER_SERVER_URL"].split("/trainjobs/")
    os.environ["KUBEFLOW_TRAINER_SERVER_URL"] = f"{before}/trainjobs/{other}/status"
    assert not update_trainjob_status(1)


def add_up() -> None:
    import os
    import socket

    from mpi4py import MPI

    world = MPI.COMM_WORLD
    total, hosts = world.allreduce(world.rank + 1), world.allgather(socket.gethostname())
    if world.rank == 0:
        print(f"user {os.getuid()} has the total {total} from {' '.join(hosts)}")


def kubectl(*args: str) -> str:
    return subprocess.run(["kubectl", *args], check=True, stdout=subprocess.PIPE, text=True).stdout


def get(what: str) -> dict[str, Any]:
    return dict(json.loads(kubectl("get", what, "--output=json")))


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.5)
    print(what)


def placement(name: str, directory: str) -> object:
    """Puts the job's pods on different nodes, and mounts the directory in them."""
    peers = {"matchLabels": {"jobset.sigs.k8s.io/jobset-name": name}}
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": peers}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    container = options.ContainerPatch("node", volume_mounts=[{"name": "d", "mountPath": "/data"}])
    volume = {"name": "d", "hostPath": {"path": directory}}
    pod = options.PodTemplatePatch(
        spec=options.PodSpecPatch(volumes=[volume], containers=[container], affinity=apart)
    )
    job = options.JobTemplatePatch(spec=options.JobSpecPatch(pod))
    jobs = options.JobSetSpecPatch([options.ReplicatedJobPatch("node", job)])
    return options.RuntimePatch(
        options.TrainingRuntimeSpecPatch(options.JobSetTemplatePatch(spec=jobs))
    )


def with_torch(client: TrainerClient, image: str, directory: str) -> None:
    trainer = CustomTrainer(func=train, func_args={"start": 10}, image=image, num_nodes=2)
    name = client.train(trainer=trainer, options=[options.Name("sum"), placement("sum", directory)])

    def progress() -> dict[str, Any]:
        status = get(f"trainjob/{name}")["status"]
        assert status["slipway"]["phase"] != "Failed", status
        return dict(status.get("trainerStatus", {}))

    job = client.wait_for_job_status(name, {"Running"}, TIMEOUT)
    assert sorted(step.name for step in job.steps) == ["node-0", "node-1"], job
    wait_until("it reports", lambda: progress().get("progressPercentage") == 40)
    first = progress()
    assert first["metrics"] == [{"name": "total", "value": "21"}], first
    assert first["estimatedRemainingSeconds"] == 60, first

    other = client.train(trainer=CustomTrainer(report_for, {"other": name}, image=image))
    client.wait_for_job_status(other, timeout=TIMEOUT)
    log = "\n".join(client.get_job_logs(other))
    assert "HTTP 401" in log and progress() == first, log

    nodes = [get(f"pod/{step.pod_name}")["spec"]["nodeName"] for step in job.steps]
    assert nodes[0] != nodes[1], nodes
    kubectl("drain", nodes[1])
    wait_until("it reports again", lambda: progress().get("progressPercentage") == 80)
    client.wait_for_job_status(name, {"Running"}, TIMEOUT)
    Path(directory, "stop").touch()
    client.wait_for_job_status(name, timeout=TIMEOUT)

    record = get(f"trainjob/{name}")["status"]["slipway"]
    assert record["retries"] == 0, record
    assert "EvictionByEvictionAPI" in [attempt["reason"] for attempt in record["attempts"]], record
    assert progress()["progressPercentage"] == 80
    for rank in range(2):
        log = "\n".join(client.get_job_logs(name, step=f"node-{rank}", follow=rank == 1))
        assert f"attempt 2, rank {rank} of 2: total 21" in log, log
    events = {(event.involved_object_kind, event.reason) for event in client.get_job_events(name)}
    assert ("Pod", "Started") in events and "TrainJob" in dict(events), events
    listed = {job.name: job.status for job in client.list_jobs()}
    assert listed == {name: "Complete", other: "Complete"}, listed


def with_mpi(client: TrainerClient, image: str) -> None:
    trainer = CustomTrainer(func=add_up, image=image, num_nodes=2, resources_per_node={"gpu": 1})
    name = client.train(runtime="deepspeed-distributed", trainer=trainer)
    client.wait_for_job_status(name, timeout=TIMEOUT)
    log = "\n".join(client.get_job_logs(name))
    assert f"user 1000 has the total 3 from {name}-launcher-0-0 {name}-node-0-0" in log, log
    assert get(f"trainjob/{name}")["status"]["slipway"]["retries"] == 0


def main(part: str, namespace: str, image: str, directory: str) -> None:
    client = TrainerClient(KubernetesBackendConfig(namespace=namespace))
    shipped = {f"{it}-distributed" for it in ["torch", "jax", "xgboost", "deepspeed", "mlx"]}
    wait_until("it lists the runtimes", lambda: {r.name for r in client.list_runtimes()} >= shipped)
    if part == "torch":
        with_torch(client, image, directory)
    else:
        with_mpi(client, image)
    for job in client.list_jobs():
        client.delete_job(job.name)
    wait_until(
        "the job and its pods are gone", lambda: not client.list_jobs() and not get("pods")["items"]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
