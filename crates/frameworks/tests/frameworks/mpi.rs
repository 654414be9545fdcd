//! MPI's files, volumes and rights, and KubeDL's older way to size a job.

use slipway_frameworks::{Options, Stage};

use crate::sample::{Objects, assert_env, assert_has, sample, yaml};

const GPU: &str = "resources: {limits: {nvidia.com/gpu: 1}}";
const INTEL: &str = "I_MPI_HYDRA_BOOTSTRAP_EXEC=/etc/mpi/kubexec.sh";
const OPEN_MPI: &str = "OMPI_MCA_plm_rsh_agent=/etc/mpi/kubexec.sh \
    OMPI_MCA_orte_default_hostfile=/etc/mpi/hostfile PRTE_MCA_plm_ssh_agent=/etc/mpi/kubexec.sh \
    PRTE_MCA_prte_default_hostfile=/etc/mpi/hostfile";

fn file<'a>(objects: &'a Objects, name: &str) -> &'a str {
    objects.get("ConfigMap", "j-config")["data"][name].as_str().unwrap()
}

#[test]
fn kubeflows_launcher_computes_only_if_it_has_a_gpu() {
    let job = sample("kubeflow/MPIJob", "Launcher Worker=2").spec("slotsPerWorker: 4");
    let objects = job.render();
    assert_eq!(file(&objects, "hostfile"), "j-worker-0 slots=4\nj-worker-1 slots=4\n");
    let hidden = "NVIDIA_VISIBLE_DEVICES= NVIDIA_DRIVER_CAPABILITIES=";
    assert_env(
        objects.container("j-launcher"),
        &format!("{OPEN_MPI} {INTEL} I_MPI_HYDRA_BOOTSTRAP=rsh {hidden}"),
    );

    let job = job.container("Launcher", GPU);
    assert!(file(&job.render(), "hostfile").starts_with("j-launcher slots=4\nj-worker-0 "));
    assert_env(job.render().container("j-launcher"), "NVIDIA_VISIBLE_DEVICES");
    let one_runs = Objects::at(&job.job(), Stage::Active, 0, &Options::default());
    assert_eq!(
        file(&one_runs, "discover_hosts.sh"),
        "#!/bin/sh\necho j-launcher:4\necho j-worker-1:4\n"
    );
}

#[test]
fn the_launcher_leads_in_both_groups() {
    for kind in ["kubeflow/MPIJob", "kubedl/MPIJob"] {
        let job = sample(kind, "Launcher Worker=9").job();
        assert_eq!(job.leader().unwrap().role.name, "Launcher", "{kind}");
    }
}

#[test]
fn kubedl_supports_three_distributions() {
    let intel = format!("{INTEL} I_MPI_HYDRA_HOST_FILE=/etc/mpi/hostfile OMPI_MCA_plm_rsh_agent");
    let mpich = "HYDRA_LAUNCHER_EXEC=/etc/mpi/kubexec.sh HYDRA_HOST_FILE=/etc/mpi/hostfile";
    for (name, env, slots) in
        [("OpenMPI", OPEN_MPI, " slots=1"), ("IntelMPI", &intel, ":1"), ("MPICH", mpich, ":1")]
    {
        let objects = sample("kubedl/MPIJob", "Launcher Worker")
            .spec(&format!("mpiDistribution: {name}"))
            .render();
        assert_env(objects.container("j-launcher-0"), env);
        assert_eq!(file(&objects, "hostfile"), format!("j-launcher-0{slots}\nj-worker-0{slots}\n"));
    }
}

#[test]
fn the_launcher_gets_kubectl_and_the_files_and_workers_only_the_agent() {
    let agent = "{path: kubexec.sh, mode: 365}";
    let hostfile = "{path: hostfile, mode: 292}";
    for (group, launcher, config, kubectl, more) in [
        ("kubedl", "j-launcher-0", "mpi-config-volume", "kubectl-volume", ""),
        (
            "kubeflow",
            "j-launcher",
            "mpi-job-config",
            "mpi-job-kubectl",
            ", {path: discover_hosts.sh, mode: 365}",
        ),
    ] {
        let objects = sample(&format!("{group}/MPIJob"), "Launcher Worker=1").render();
        let volume = |items: &str| {
            format!("{{name: {config}, configMap: {{name: j-config, items: [{items}]}}}}")
        };
        let volumes = format!(
            "volumes: [{}, {{name: {kubectl}, emptyDir: {{}}}}]",
            volume(&format!("{agent}, {hostfile}{more}"))
        );
        assert_has(objects.pod_spec(launcher), &volumes);
        assert_has(objects.pod_spec("j-worker-0"), &format!("volumes: [{}]", volume(agent)));

        let mounts = format!(
            "volumeMounts: [{{name: {kubectl}, mountPath: /opt/kube}}, {{name: {config}, mountPath: /etc/mpi}}]"
        );
        let delivery = &objects.pod_spec(launcher)["initContainers"][0];
        assert_has(objects.container(launcher), &mounts);
        assert_has(
            delivery,
            &format!("name: kubectl-delivery, image: '{group}/kubectl-delivery:latest', {mounts}"),
        );
        assert_env(delivery, "TARGET_DIR=/opt/kube NAMESPACE=ns");
    }
}

#[test]
fn a_worker_with_nothing_to_run_sleeps() {
    const SLEEP: &str = "command: [sleep], args: [365d]";
    for (kind, given, expected) in [
        ("kubedl/MPIJob", "", SLEEP),
        ("kubedl/MPIJob", "args: [a]", "command: null, args: [a]"),
        ("kubeflow/MPIJob", "args: [a]", SLEEP),
        ("kubeflow/MPIJob", "command: [c]", "command: [c], args: null"),
    ] {
        let objects = sample(kind, "Launcher Worker=1").container("Worker", given).render();
        assert_has(objects.container("j-worker-0"), expected);
    }
}

#[test]
fn the_agent_enters_the_main_container_whatever_its_name() {
    let job = sample("kubeflow/MPIJob", "Launcher Worker=1")
        .pod_spec("Worker", "containers: [{name: a, image: i}, {name: b, image: i}]");
    assert!(file(&job.render(), "kubexec.sh").contains("--container 'a' "));
    assert!(
        file(&job.clone().spec("mainContainer: b").render(), "kubexec.sh")
            .contains("--container 'b' ")
    );
    job.spec("mainContainer: c")
        .assert_refused("spec.mainContainer: the workers have no container \"c\"");
}

#[test]
fn the_launcher_may_enter_its_own_workers_and_no_other_pod() {
    let read = "{apiGroups: [''], resources: [pods], verbs: [get, list, watch]}";
    let enter = "{apiGroups: [''], resources: [pods/exec], resourceNames: [j-worker-0, j-worker-1], verbs: [create, get]}";
    let alone = sample("kubeflow/MPIJob", "Launcher").render();
    assert_eq!(alone.get("Role", "j-launcher")["rules"], yaml(&format!("[{read}]")));

    for (chosen, account) in [("", "j-launcher"), ("serviceAccountName: mine", "mine")] {
        let objects =
            sample("kubeflow/MPIJob", "Launcher Worker=2").pod_spec("Launcher", chosen).render();
        assert_eq!(objects.get("Role", "j-launcher")["rules"], yaml(&format!("[{read}, {enter}]")));
        let binding = format!(
            "roleRef: {{name: j-launcher}}, subjects: [{{name: {account}, namespace: ns}}]"
        );
        assert_has(objects.get("RoleBinding", "j-launcher"), &binding);
        assert_eq!(objects.pod_spec("j-launcher")["serviceAccountName"], account);
        let owners = &objects.get("ServiceAccount", account)["metadata"]["ownerReferences"];
        assert_eq!(owners.is_array(), chosen.is_empty(), "the user's account outlives the job");
    }
    let kubedl = sample("kubedl/MPIJob", "Launcher Worker").render();
    assert_eq!(["ServiceAccount", "Role", "RoleBinding"].map(|kind| kubedl.names(kind)), [""; 3]);
}

#[test]
fn legacy_fields_size_the_workers_from_one_template() {
    let legacy = |fields: &str, resources: &str| {
        let template =
            format!("template: {{spec: {{containers: [{{name: any, image: i, {resources}}}]}}}}");
        sample("kubedl/MPIJob", "").spec(&template).spec(fields)
    };
    for (fields, resources, workers, slots, limits) in [
        ("gpus: 12, gpusPerNode: 4", "", 3, 4, "nvidia.com/gpu: '4'"),
        ("gpus: 2, gpusPerNode: 4", "", 1, 2, "nvidia.com/gpu: '2'"),
        ("gpus: 6, gpusPerNode: 3, slotsPerWorker: 1", "", 2, 1, "nvidia.com/gpu: '3'"),
        ("processingUnits: 2, processingResourceType: cpu", "", 2, 1, "cpu: '1'"),
        ("replicas: 3", "resources: {limits: {nvidia.com/gpu: 8}}", 3, 8, "nvidia.com/gpu: 8"),
    ] {
        let job = legacy(fields, resources);
        assert_eq!(job.job().role("Worker").unwrap().replicas, workers, "{fields}");
        assert!(
            file(&job.render(), "hostfile").starts_with(&format!("j-launcher-0 slots={slots}\n"))
        );
        assert_has(&job.render().container("j-worker-0")["resources"]["limits"], limits);
    }
    legacy("gpus: 1, processingUnits: 1", "").assert_refused("spec.gpus: cannot be set beside");
    legacy("gpus: 8, gpusPerNode: 3", "").assert_refused("spec.gpus: must be a multiple of the 3");
    legacy("gpus: 2", "resources: many").assert_refused("resources: must be a mapping");
}
