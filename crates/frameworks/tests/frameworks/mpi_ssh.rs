//! MPIJob of `kubeflow.org/v2beta1`.

use serde_json::json;
use slipway_frameworks::{Options, RestartPolicy, Stage};
use slipway_resources::kinds::Group;
use slipway_resources::training::mpi::VERSION_ANNOTATION;

use crate::sample::{Objects, Sample, assert_env, assert_has, sample};

pub fn over_ssh(roles: &str) -> Sample {
    let mut job = sample("kubeflow/MPIJob", roles);
    job.object["apiVersion"] = Group::MpiOperator.api_version().into();
    job.kind = job.kind.as_created(&marked("v2beta1"));
    job
}

fn marked(version: &str) -> serde_json::Value {
    let template = json!({"metadata": {"annotations": {VERSION_ANNOTATION: version}}});
    json!({"mpiReplicaSpecs": {"Launcher": {"template": template}}})
}

#[test]
fn the_mark_decides_the_version_and_only_for_kubeflows_mpijob() {
    let v2beta1 = over_ssh("Launcher").kind;
    assert_eq!(v2beta1.group, Group::MpiOperator);
    assert_eq!(v2beta1.as_created(&marked("v1")).group, Group::Kubeflow);
    assert_eq!(v2beta1.as_created(&json!({})), v2beta1);
    let mistyped = serde_json::from_str(&marked("v1").to_string().replace("Launcher", "launcher"));
    assert_eq!(v2beta1.as_created(&mistyped.unwrap()).group, Group::Kubeflow);
    let kubedl = sample("kubedl/MPIJob", "Launcher").kind;
    assert_eq!(kubedl.as_created(&marked("v2beta1")), kubedl);
}

#[test]
fn workers_run_sshd_under_one_service_and_the_launcher_gets_no_rights() {
    let objects = over_ssh("Launcher Worker=2").spec("slotsPerWorker: 4").render();
    assert_eq!(objects.names("Pod"), "j-launcher j-worker-0 j-worker-1");
    assert_eq!(["Service", "Secret", "Role"].map(|kind| objects.names(kind)), ["j", "j-ssh", ""]);
    assert_has(
        objects.get("Pod", "j-worker-1"),
        "metadata: {labels: {training.kubeflow.org/job-role: worker, \
           training.kubeflow.org/replica-index: '1', training.kubeflow.org/operator-name: mpi-operator}}, \
         spec: {hostname: j-worker-1, subdomain: j, dnsConfig: {searches: [j.ns.svc.cluster.local]}, \
           containers: [{command: [/usr/sbin/sshd, -De], ports: null, volumeMounts: [{mountPath: /root/.ssh}]}]}",
    );
    assert_env(
        objects.container("j-launcher"),
        "K_MPI_JOB_ROLE=launcher OMPI_MCA_orte_set_default_slots=4 NVIDIA_VISIBLE_DEVICES= \
         PRTE_MCA_prte_default_hostfile=/etc/mpi/hostfile OMPI_MCA_plm_rsh_agent",
    );
    let hostfile = &objects.get("ConfigMap", "j-config")["data"]["hostfile"];
    assert_eq!(hostfile, "j-worker-0.j.ns.svc slots=4\nj-worker-1.j.ns.svc slots=4\n");
}

#[test]
fn a_launcher_that_is_a_worker_comes_first() {
    let job =
        over_ssh("Launcher Worker=2").spec("runLauncherAsWorker: true, mpiImplementation: MPICH");
    let objects = job.render();
    let index =
        |pod| &objects.get("Pod", pod)["metadata"]["labels"]["training.kubeflow.org/replica-index"];
    assert_eq!(["j-launcher", "j-worker-0"].map(index), ["0", "1"]);
    assert_env(
        objects.container("j-launcher"),
        "HYDRA_HOST_FILE=/etc/mpi/hostfile NVIDIA_VISIBLE_DEVICES",
    );
    let running = Objects::at(&job.job(), Stage::Active, 0, &Options::default());
    let files = &running.get("ConfigMap", "j-config")["data"];
    assert_eq!(
        files["hostfile"],
        "j-launcher.j.ns.svc:1\nj-worker-0.j.ns.svc:1\nj-worker-1.j.ns.svc:1\n"
    );
    assert_eq!(
        files["discover_hosts.sh"],
        "#!/bin/sh\necho j-launcher.j.ns.svc\necho j-worker-1.j.ns.svc\n"
    );
}

#[test]
fn only_a_launcher_whose_name_is_looked_up_waits_for_it() {
    let waits_in = |implementation: &str, wait_tries| {
        let job = over_ssh("Launcher Worker").spec(&format!("mpiImplementation: {implementation}"));
        let objects = Objects(job.job().render(&Options { wait_tries, ..Options::default() }));
        assert_has(objects.pod_spec("j-worker-0"), "initContainers: null");
        objects.pod_spec("j-launcher")["initContainers"][0].clone()
    };
    for implementation in ["MPICH", "Intel", "OpenMPI, runLauncherAsWorker: true"] {
        assert_env(
            &waits_in(implementation, 1800),
            "HOST=j-launcher.j ADDRESS=status.podIP TRIES=60",
        );
        assert!(waits_in(implementation, 0).is_null());
    }
    assert!(waits_in("OpenMPI", 1800).is_null());
}

#[test]
fn the_private_key_is_readable_by_its_user_and_acceptable_to_ssh() {
    let mode = |spec: &str, pod: &str| {
        let objects = over_ssh("Launcher").spec(spec).pod_spec("Launcher", pod).render();
        objects.pod_spec("j-launcher")["volumes"][0]["secret"]["items"][0]["mode"].clone()
    };
    let user = "sshAuthMountPath: /home/a/.ssh";
    assert_eq!(mode("", ""), 0o600);
    assert_eq!(mode(user, ""), 0o644);
    assert_eq!(mode(user, "securityContext: {fsGroup: 1}"), 0o640);
}

#[test]
fn the_launcher_retries_six_times_under_either_policy() {
    let job = over_ssh("Launcher Worker").role("Launcher", "restartPolicy: Never").job();
    let restart = |role| job.role(role).unwrap().restart;
    assert_eq!(
        (restart("Launcher"), restart("Worker")),
        (RestartPolicy::OnFailure, RestartPolicy::Never)
    );
    assert_eq!(job.policy.backoff_limit, Some(6));
}

#[test]
fn each_version_refuses_the_others_fields() {
    let job = || over_ssh("Launcher Worker");
    job()
        .spec("mainContainer: mpi")
        .assert_refused("is a field of kubeflow.org/v1, and this job is of v2beta1");
    sample("kubeflow/MPIJob", "Launcher")
        .spec("sshAuthMountPath: /a")
        .assert_refused("spec.sshAuthMountPath: is a field of kubeflow.org/v2beta1");
    job().spec("mpiImplementation: IntelMPI").assert_refused("is not one of OpenMPI, Intel, MPICH");
    job().spec("sshAuthMountPath: .ssh").assert_refused("must be an absolute path");
    job().role("Worker", "restartPolicy: ExitCode").assert_refused("must be Never or OnFailure");
    job().spec("runPolicy: {managedBy: kubeflow.org/mpi-operator}").job();
}
