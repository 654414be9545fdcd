"""A test's own namespace in the sandbox, and jobs for it."""

import json
import subprocess
import uuid
from typing import Any

import slipway
from slipway import models

# Rank 2 serves its peers until all three have called, then takes more memory than it may have.
# They fail after it, when they find it gone.
OUT_OF_MEMORY = """
echo "rank $RANK starts"
if [ "$RANK" = 2 ]; then
  touch /tmp/calls /tmp/rank=0 /tmp/rank=1 /tmp/rank=3
  httpd -f -vv -p 7000 -h /tmp 2>/tmp/calls &
  until [ "$(grep -o 'rank=.' /tmp/calls | sort -u | wc -l)" = 3 ]; do sleep 0.2; done
  echo "allocating the batch"
  exec tail /dev/zero
fi
call() { wget -qO /dev/null "http://hungry-worker-1:7000/rank=$RANK" 2>/dev/null; }
until call; do sleep 0.2; done
while call; do sleep 0.2; done
echo "connection reset by peer"
exit 1
"""
UNTIL_STOPPED = "trap 'exit 0' TERM; sleep 900 & wait"


def kubectl(*arguments: str, stdin: str | None = None) -> str:
    command = ["kubectl", *arguments]
    return subprocess.run(
        command, input=stdin, text=True, stdout=subprocess.PIPE, check=True, timeout=240
    ).stdout


def shell_job(name: str, script: str, workers: int = 0, **policy: Any) -> models.KubeflowPyTorchJob:  # noqa: ANN401
    container = models.Container(
        name="pytorch",
        image="busybox",
        image_pull_policy="IfNotPresent",
        command=["sh", "-c", script],
        resources=models.ResourceRequirements(requests={"cpu": "50m"}, limits={"memory": "48Mi"}),
    )
    template = models.PodTemplate(spec=models.PodSpec(containers=[container]))
    roles = {
        role: models.ReplicaSpec(replicas=count, restart_policy="Never", template=template)
        for role, count in [("Master", 1), ("Worker", workers)]
        if count
    }
    return models.KubeflowPyTorchJob(
        metadata=models.ObjectMeta(name=name, labels={"job": name}),
        spec=models.KubeflowPyTorchJobSpec(
            pytorch_replica_specs=roles, run_policy=models.RunPolicy(**policy)
        ),
    )


def resource(api_version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


class Namespace:
    def __init__(self) -> None:
        self.name = f"py-{uuid.uuid4().hex[:8]}"
        self.uid = kubectl("create", "namespace", self.name, "-o=jsonpath={.metadata.uid}")
        self.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=180s")
        self.client = slipway.Client(namespace=self.name)

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        return kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def apply(self, manifest: dict[str, Any]) -> None:
        self.kubectl("apply", "-f", "-", stdin=json.dumps(manifest))

    def token(self, verbs: str) -> str:
        """The token of a new service account that may do only this to PyTorchJobs."""
        name = f"user-{uuid.uuid4().hex[:4]}"
        self.kubectl("create", "serviceaccount", name)
        jobs = "--resource=pytorchjobs.kubeflow.org"
        self.kubectl("create", "role", name, f"--verb={verbs}", jobs)
        account = f"--serviceaccount={self.name}:{name}"
        self.kubectl("create", "rolebinding", name, f"--role={name}", account)
        return self.kubectl("create", "token", name).strip()

    def delete(self) -> None:
        self.client.close()
        kubectl("delete", "namespace", self.name, "--wait=false")
