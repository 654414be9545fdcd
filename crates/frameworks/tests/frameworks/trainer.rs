//! TrainJobs, and the runtimes that they are made from.

use serde_json::{Value, json};
use slipway_frameworks::trainer::{
    attach_runtime, check_runtime, redacted_field, shipped_runtimes,
};
use slipway_frameworks::{Options, Progress, Purpose, RoleProgress, Stage, check_update, redacted};
use slipway_resources::kinds::JobKind;

use crate::sample::{Objects, Sample, UID, assert_env, assert_has, yaml};

const TUNE: &str = "torchtune-llama3.2-1b";
const SET: &str = "/spec/template/spec";

fn shipped(name: &str) -> Value {
    shipped_runtimes().into_iter().find(|it| it["metadata"]["name"] == name).unwrap()
}

/// A shipped runtime with `fields` set in the object at `pointer`.
fn edited(name: &str, pointer: &str, fields: &str) -> Value {
    let mut runtime = shipped(name);
    let target = runtime.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
    target.extend(yaml(&format!("{{{fields}}}")).as_object().unwrap().clone());
    runtime
}

fn made_from(runtime: &Value, spec: &str) -> Sample {
    let kind = JobKind::find("trainer.kubeflow.org/v1alpha1", "TrainJob").unwrap();
    let mut object = json!({
        "apiVersion": kind.api_version(),
        "kind": kind.kind(),
        "metadata": {"name": "j", "namespace": "ns", "uid": UID},
        "spec": {"runtimeRef": {"name": runtime["metadata"]["name"]}},
    });
    attach_runtime(&mut object, &runtime["spec"].to_string());
    Sample { kind, object }.spec(spec)
}

fn job(runtime: &str, spec: &str) -> Sample {
    made_from(&shipped(runtime), spec)
}

fn patch(manager: &str, job: &str, pod: &str) -> String {
    let jobs = format!("[{{name: {job}, template: {{spec: {{template: {{spec: {{{pod}}}}}}}}}}}]");
    format!(
        "{{manager: {manager}, trainingRuntimeSpec: {{template: {{spec: {{replicatedJobs: {jobs}}}}}}}}}"
    )
}

#[test]
fn every_shipped_runtime_runs_a_job_that_only_names_it() {
    for runtime in shipped_runtimes() {
        assert_eq!(check_runtime(&runtime).iter().next(), None);
        let job = made_from(&runtime, "");
        assert_eq!(job.check().problems.iter().next(), None);
        assert_ne!(job.render().names("Pod"), "");
    }
}

#[test]
fn pods_have_the_names_and_labels_that_a_jobset_would_give() {
    let objects = job("torch-distributed", "trainer: {numNodes: 2, image: mine}").render();
    assert_eq!(
        (objects.names("Pod"), objects.names("Service")),
        ("j-node-0-0 j-node-0-1".into(), "j".into())
    );
    assert_has(
        objects.get("Pod", "j-node-0-1"),
        "metadata: {labels: {jobset.sigs.k8s.io/jobset-name: j, jobset.sigs.k8s.io/replicatedjob-name: node, \
           batch.kubernetes.io/job-completion-index: '1'}, \
           annotations: {batch.kubernetes.io/job-completion-index: '1'}}, \
         spec: {hostname: j-node-0-1, subdomain: j, restartPolicy: Never, containers: [{image: mine}]}",
    );
}

#[test]
fn only_the_trainer_can_report_progress_and_only_where_it_is_served() {
    let job = job(TUNE, "").job();
    assert_env(
        Objects(job.render(&Options::default())).container("j-node-0-0"),
        "KUBEFLOW_TRAINER_SERVER_URL",
    );
    let (progress_url, progress_ca_from) = (Some("https://a".into()), Some("ca".into()));
    let options = Options { progress_url, progress_ca_from, ..Options::default() };
    let objects = Objects(job.render(&options));
    assert_env(
        objects.container("j-node-0-0"),
        "KUBEFLOW_TRAINER_SERVER_URL=https://a/apis/trainer.kubeflow.org/v1alpha1/namespaces/ns/trainjobs/j/status \
         KUBEFLOW_TRAINER_SERVER_TOKEN=/var/run/secrets/kubeflow/trainer/token",
    );
    assert_env(objects.container("j-model-initializer-0-0"), "KUBEFLOW_TRAINER_SERVER_URL");

    let config_maps = |stage| Objects::at(&job, stage, 0, &options).names("ConfigMap");
    assert_eq!(config_maps(Stage::Active), "j-runtime-snapshot j-tls-config");
    let finished = Stage::Finished { succeeded: true, at: jiff::Timestamp::UNIX_EPOCH };
    assert_eq!(config_maps(finished), "j-runtime-snapshot");
}

#[test]
fn each_policy_sets_its_variables_even_with_no_trainer() {
    let two = "trainer: {numNodes: 2, resourcesPerNode: {limits: {nvidia.com/gpu: 4}}}";
    for (runtime, spec, pod, expected) in [
        (
            "torch",
            "",
            0,
            "PET_NNODES=1 PET_NPROC_PER_NODE=1 PET_MASTER_ADDR=j-node-0-0.j PET_MASTER_PORT=29500",
        ),
        (
            "torch",
            two,
            1,
            "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=auto JOB_COMPLETION_INDEX=1",
        ),
        (
            "torch",
            "trainer: {resourcesPerNode: {requests: {cpu: 2500m}, limits: {cpu: 8}}}",
            0,
            "PET_NPROC_PER_NODE=3",
        ),
        ("torch", "trainer: {numProcPerNode: 5}", 0, "PET_NPROC_PER_NODE=5"),
        (
            "jax",
            two,
            1,
            "JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1 JAX_COORDINATOR_ADDRESS=j-node-0-0.j:29500",
        ),
        ("xgboost", two, 1, "DMLC_TRACKER_URI=j-node-0-0.j DMLC_TASK_ID=1 DMLC_NUM_WORKER=8"),
        ("xgboost", "", 0, "DMLC_NUM_WORKER=1 DMLC_TRACKER_PORT=29500"),
    ] {
        let objects = job(&format!("{runtime}-distributed"), spec).render();
        assert_env(objects.container(&format!("j-node-0-{pod}")), expected);
    }
    let elsewhere =
        made_from(&edited("torch-distributed", SET, "network: {subdomain: net}"), "").render();
    assert_env(elsewhere.container("j-node-0-0"), "PET_MASTER_ADDR=j-node-0-0.net");
    assert_eq!(elsewhere.names("Service"), "net");
}

#[test]
fn under_mpi_the_workers_get_the_image_and_keep_their_sshd() {
    let spec = "trainer: {numNodes: 3, image: mine, command: [mpirun], resourcesPerNode: {limits: {a.io/gpu: 2}}}";
    let sample = job("deepspeed-distributed", spec);
    let objects = sample.render();
    assert_eq!(objects.names("Pod"), "j-launcher-0-0 j-node-0-0 j-node-0-1");
    assert_has(objects.container("j-launcher-0-0"), "image: mine, command: [mpirun]");
    assert_has(objects.container("j-node-0-1"), "image: mine, resources: {limits: {a.io/gpu: 2}}");
    assert_eq!(objects.container("j-node-0-1")["command"][0], "/usr/sbin/sshd");
    let hostfile = &objects.get("ConfigMap", "j-mpi-hostfile")["data"]["hostfile"];
    assert_eq!(hostfile, "j-launcher-0-0.j slots=2\nj-node-0-0.j slots=2\nj-node-0-1.j slots=2\n");

    let job = sample.job();
    assert_eq!(job.role("launcher").unwrap().after[0].role, "node");
    assert_eq!(job.role("node").unwrap().purpose, Purpose::Serves);
    let done = RoleProgress { replicas: 1, succeeded: 1, ..RoleProgress::default() };
    let serving = RoleProgress { replicas: 2, active: 2, ..RoleProgress::default() };
    assert!(job.has_succeeded(&Progress([("launcher", done), ("node", serving)].into())));
}

#[test]
fn one_node_under_mpi_is_one_host() {
    assert_eq!(
        job("mlx-distributed", "trainer: {numNodes: 1}").render().names("Pod"),
        "j-launcher-0-0"
    );
    let apart = edited("mlx-distributed", "/spec/mlPolicy/mpi", "runLauncherAsNode: false");
    let objects =
        made_from(&apart, "trainer: {resourcesPerNode: {limits: {a.io/gpu: 2}}}").render();
    assert_eq!(
        objects.get("ConfigMap", "j-mpi-hostfile")["data"]["hostfile"],
        "j-node-0-0.j slots=2\n"
    );
    assert_has(objects.container("j-launcher-0-0"), "resources: null");
}

#[test]
fn initializers_get_their_settings_and_share_a_claim_with_the_trainer() {
    let spec = "initializer: {dataset: {storageUri: 's3://a/b', env: [{name: A, value: b}], secretRef: {name: s}}}";
    let sample = job(TUNE, spec);
    let objects = sample.render();
    let dataset = objects.container("j-dataset-initializer-0-0");
    assert_has(dataset, "envFrom: [{secretRef: {name: s}}]");
    assert_env(dataset, "STORAGE_URI=s3://a/b A=b PET_NNODES");
    assert_eq!(
        objects.get("PersistentVolumeClaim", "initializer-j")["metadata"]["ownerReferences"][0]["uid"],
        UID
    );
    for pod in ["j-model-initializer-0-0", "j-node-0-0"] {
        assert_has(
            &objects.pod_spec(pod)["volumes"][0],
            "persistentVolumeClaim: {claimName: initializer-j}",
        );
    }
    let made = sample.job();
    assert!(
        !made.is_rank(made.role("dataset-initializer").unwrap())
            && made.is_rank(made.role("node").unwrap())
    );
    job("torch-distributed", spec)
        .assert_refused("spec.initializer.dataset: the runtime has no dataset-initializer");

    let kept = edited(
        TUNE,
        &format!("{SET}/volumeClaimPolicies/0"),
        "retentionPolicy: {whenDeleted: Retain}",
    );
    let objects = made_from(&kept, "").render();
    assert_has(
        objects.get("PersistentVolumeClaim", "initializer-j"),
        "metadata: {ownerReferences: null}",
    );
}

#[test]
fn tune_run_gains_the_recipe_that_fits_the_job() {
    let command = |trainer: &str| {
        let objects = job(TUNE, &format!("trainer: {{command: [tune, run], {trainer}}}")).render();
        assert_env(objects.container("j-node-0-0"), "PET_NNODES=1 PET_MASTER_ADDR");
        let words = objects.container("j-node-0-0")["command"].as_array().unwrap().iter();
        Vec::from_iter(words.map(|word| word.as_str().unwrap())).join(" ")
    };
    let whole = command("");
    let start = "tune run --rdzv_endpoint=j-node-0-0.j:29500 full_finetune_distributed --config llama3_2/1B_full ";
    assert!(
        whole.starts_with(start) && whole.contains("output_dir=") && !whole.contains("dataset="),
        "{whole}"
    );
    let small = command("numProcPerNode: 1, args: ['model.quantize_base=True']");
    assert!(small.starts_with(
        "tune run lora_finetune_single_device --config llama3_2/1B_qlora_single_device"
    ));
    job(TUNE, "trainer: {command: [tune, run], numNodes: 2}")
        .assert_refused("no config llama3_2/1B_full_multinode");
    job(TUNE, "trainer: {command: [tune, run], args: [output_dir=/a]}")
        .assert_refused("args[0]: is set by the runtime");
}

#[test]
fn patches_merge_in_order_and_before_the_trainer() {
    let first = patch(
        "a.io/a",
        "node",
        "nodeSelector: {a: '1', b: '1'}, tolerations: [{key: a}], volumes: [{name: v, emptyDir: {}}], \
         containers: [{name: node, volumeMounts: [{name: v, mountPath: /v}]}]",
    );
    let second = patch(
        "a.io/b",
        "node",
        "nodeSelector: {b: '2'}, tolerations: [{key: b}], volumes: [{name: v, hostPath: {path: /p}}]",
    );
    let labels = "{manager: a.io/c, trainingRuntimeSpec: {template: {metadata: {labels: {team: t, kueue.x-k8s.io/queue-name: q}}}}}";
    let spec = format!("runtimePatches: [{first}, {second}, {labels}], trainer: {{image: mine}}");
    assert_has(
        job("torch-distributed", &spec).render().get("Pod", "j-node-0-0"),
        "metadata: {labels: {team: t, kueue.x-k8s.io/queue-name: null}}, \
         spec: {nodeSelector: {a: '1', b: '2'}, tolerations: [{key: b}], \
           volumes: [{name: v, emptyDir: null, hostPath: {path: /p}}], \
           containers: [{image: mine, volumeMounts: [{mountPath: /v}]}]}",
    );
}

#[test]
fn a_job_is_refused_by_the_field_at_fault() {
    let patched = |job, pod| format!("runtimePatches: [{}]", patch("a.io/a", job, pod));
    for (spec, words) in [
        (patched("nodes", ""), "the runtime has no job \"nodes\"; did you mean \"node\"?"),
        (patched("node", "hostNetwork: true"), "hostNetwork: cannot be patched"),
        (patched("node", "containers: [{name: other}]"), "has no \"other\" in containers"),
        (patched("node", "containers: [{name: node, env: [{name: A}]}]"), "use spec.trainer.env"),
        (
            patched("node", "").replace("template: {spec: {template", "template: {metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: a}}, spec: {template"),
            "trainjob-ancestor-step]: cannot be patched",
        ),
        ("podTemplateOverrides: [{}]".into(), "use runtimePatches"),
        (
            "trainer: {env: [{name: PET_NNODES}]}".into(),
            "env[0].name: PET_NNODES is set by the runtime",
        ),
        ("trainer: {numNodes: 0}".into(), "spec.trainer.numNodes: must be at least 1"),
        ("trainer: {numNodes: 2000000}".into(), "replicas; the limit is"),
        (
            "trainer: {resourcesPerNode: {limits: {cpu: -1}}}".into(),
            "limits.cpu: must not be negative",
        ),
        ("runtimeRef: {kind: Runtime}".into(), "spec.runtimeRef.kind"),
    ] {
        job("torch-distributed", &spec).assert_refused(words);
    }
}

#[test]
fn what_a_runtime_asks_for_and_slipway_does_not_do_is_refused_by_name() {
    let replicated = &format!("{SET}/replicatedJobs/0");
    let batch = &format!("{replicated}/template/spec");
    for (pointer, fields, words) in [
        ("/spec/mlPolicy", "flux: {}", "spec.mlPolicy.flux: is not supported"),
        ("/spec/mlPolicy", "jax: {}", "may have only one of"),
        ("/spec/mlPolicy/torch", "elasticPolicy: {}", "elasticPolicy: is not supported"),
        (SET, "coordinator: {}", "coordinator: is not supported"),
        (SET, "failurePolicy: {rules: [{}]}", "rules: is not supported"),
        (SET, "successPolicy: {operator: All, targetReplicatedJobs: [a]}", "there is no job \"a\""),
        (replicated, "replicas: 2", "replicas: must be 1"),
        (replicated, "dependsOn: [{name: node, status: Ready}]", "listed earlier"),
        (batch, "podFailurePolicy: {}", "podFailurePolicy: is not supported"),
        (batch, "somethingNew: 1", "somethingNew: unknown field"),
    ] {
        let runtime = edited("torch-distributed", pointer, fields);
        assert!(
            check_runtime(&runtime).refusal().contains(words),
            "{}",
            check_runtime(&runtime).refusal()
        );
        made_from(&runtime, "")
            .assert_refused("spec.runtimeRef: in ClusterTrainingRuntime torch-distributed, spec.");
    }
}

#[test]
fn each_restart_of_the_set_gives_the_retries_again() {
    let limit = |runtime: &Value| made_from(runtime, "").job().policy.backoff_limit;
    assert_eq!(limit(&shipped("jax-distributed")), Some(6));
    assert_eq!(limit(&edited("jax-distributed", SET, "failurePolicy: {maxRestarts: 1}")), Some(13));
}

#[test]
fn a_runtimes_gang_leaves_the_initializers_out() {
    let runtime =
        edited(TUNE, "/spec", "podGroupPolicy: {volcano: {networkTopology: {mode: hard}}}");
    let sample = made_from(&runtime, "trainer: {numNodes: 3}");
    let extras = Objects::at(&sample.job(), Stage::Active, 0, &Options::default());
    assert_has(extras.get("PodGroup", "j"), "spec: {minMember: 3, networkTopology: {mode: hard}}");
    let objects = sample.render();
    assert_has(objects.pod_spec("j-node-0-2"), "schedulerName: volcano");
    assert_has(objects.pod_spec("j-model-initializer-0-0"), "schedulerName: null");
}

/// A shipped runtime with one more job, `other`, at this position.
fn with_other_job(name: &str, position: usize, fields: &str) -> Value {
    let mut runtime = shipped(name);
    let pod = "{spec: {containers: [{name: a, image: i}]}}";
    let other =
        yaml(&format!("{{name: other, template: {{spec: {{template: {pod}}}}}, {fields}}}"));
    runtime["spec"]["template"]["spec"]["replicatedJobs"]
        .as_array_mut()
        .unwrap()
        .insert(position, other);
    runtime
}

#[test]
fn under_mpi_a_later_step_must_succeed_too() {
    let runtime =
        with_other_job("mlx-distributed", 2, "dependsOn: [{name: launcher, status: Complete}]");
    let job = made_from(&runtime, "").job();
    let role = |succeeded| RoleProgress { replicas: 1, succeeded, ..RoleProgress::default() };
    let ends = |other| {
        job.has_succeeded(&Progress([("launcher", role(1)), ("other", role(other))].into()))
    };
    assert_eq!([0, 1].map(ends), [false, true]);
}

#[test]
fn trainers_that_wait_for_a_server_are_the_gang() {
    let mut runtime = with_other_job("torch-distributed", 0, "");
    runtime["spec"]["podGroupPolicy"] = yaml("{coscheduling: {}}");
    let set = runtime.pointer_mut(SET).unwrap();
    set["successPolicy"] = yaml("{operator: All, targetReplicatedJobs: [node]}");
    set["replicatedJobs"][1]["dependsOn"] = yaml("[{name: other, status: Ready}]");
    let objects = made_from(&runtime, "trainer: {numNodes: 8}").render();
    assert_has(objects.get("PodGroup", "j"), "spec: {minMember: 8, scheduleTimeoutSeconds: 60}");
    assert_has(
        objects.get("Pod", "j-other-0-0"),
        "metadata: {labels: {scheduling.x-k8s.io/pod-group: null}}",
    );
}

#[test]
fn only_placement_may_change_and_only_while_suspended() {
    let refusal = |before: &str, after: &str| {
        let [old, new] = [before, after].map(|spec| job("torch-distributed", spec));
        check_update(old.kind, &old.object, &new.object).refusal()
    };
    let with = |pod| format!("runtimePatches: [{}]", patch("a.io/a", "node", pod));
    let placed = with("nodeSelector: {a: b}");
    assert_eq!(refusal("suspend: true", &format!("suspend: false, {placed}")), "");
    assert!(refusal("", &placed).contains("only while the job is suspended"));
    assert!(refusal("suspend: true", &with("serviceAccountName: a")).contains("may change only"));
    assert!(refusal("", "trainer: {numNodes: 2}").contains("spec.trainer: cannot be changed"));
}

#[test]
fn history_keeps_no_credential_of_a_download_and_no_runtime() {
    let stored = |uri: &str| {
        redacted(&job(TUNE, &format!("initializer: {{model: {{storageUri: '{uri}'}}}}")).object)
    };
    let signed = stored("https://me:secret@host/a@b?signature=secret");
    assert_eq!(
        signed["spec"]["initializer"]["model"]["storageUri"],
        "https://REDACTED@host/a@b?REDACTED"
    );
    assert_eq!(redacted_field(&signed).unwrap(), "spec.initializer.model.storageUri");
    assert_eq!((redacted_field(&stored("hf://a/b@main")), signed.get("status")), (None, None));
}

#[test]
fn a_damaged_job_or_runtime_is_refused_or_rendered() {
    let placed = patch(
        "a.io/a",
        "node",
        "volumes: [{name: v}], containers: [{name: node, securityContext: {}}]",
    );
    let spec = format!(
        "runtimePatches: [{placed}], labels: {{a: b}}, trainer: {{command: [tune, run], args: [a], numNodes: 1, \
         env: [{{name: A}}], resourcesPerNode: {{limits: {{cpu: 1}}}}}}"
    );
    let rules = "podGroupPolicy: {coscheduling: {}}";
    let originals = [
        (
            edited(TUNE, "/spec", rules),
            format!("{spec}, initializer: {{model: {{storageUri: 'https://a/b'}}}}"),
        ),
        (edited("mlx-distributed", SET, "startupPolicy: {startupPolicyOrder: InOrder}"), spec),
    ];
    slipway_fuzz::run(
        &originals.map(|(runtime, spec)| (made_from(&runtime, &spec), runtime)),
        |(job, runtime), random| match random.bool() {
            true => slipway_fuzz::damage(&mut job.object, random),
            false => slipway_fuzz::damage(runtime, random),
        },
        |(original, _), (damaged, runtime)| {
            let mut damaged = damaged.clone();
            check_runtime(runtime);
            redacted(&damaged.object);
            check_update(original.kind, &original.object, &damaged.object);
            if damaged.object.is_object() {
                attach_runtime(&mut damaged.object, &runtime["spec"].to_string());
            }
            let checked = damaged.check();
            assert_eq!(checked.job.is_none(), checked.problems.has_errors());
            checked.job.map(|job| job.render(&Options::default())).is_some()
        },
    );
}
