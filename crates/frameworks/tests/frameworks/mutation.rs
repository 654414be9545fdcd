//! No manifest, however damaged, makes reading or rendering panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_frameworks::{Launch, Options, Stage, check_update, redacted};

use crate::sample::{KINDS, Objects, Sample, sample, yaml};

const ROUNDS: u64 = 2000;

const ODD_VALUES: &str = r#"[null, true, 0, -1, 1, 3, 65536, 2147483647, 4294967296,
    9223372036854775807, -9223372036854775808, 18446744073709551615, 0.5, 1.0e+300, "", " ", "/", "-",
    "é☃", "a'b", "0", "9223372036854775807", "8Ei", "1e999", "-1Gi", "{", "null", "[]", "true",
    "@every 9999999h", "@every -1s", "TZ= ", "0 0 31 2 *", "9999-12-30T00:00:00Z",
    [], [null], [[]], [{}], {}, {"": null}, {a: {b: 1}}]"#;

const POD: &str = "affinity: {nodeAffinity: {}}, volumes: [{name: v}], serviceAccountName: s, \
    initContainers: [{name: init, image: i, resources: {requests: {cpu: 1}}}]";
const CONTAINER: &str = "command: [c], workingDir: /w, env: [{name: ZK_ADDR, value: z}], \
    ports: [{name: tfjob-port, containerPort: 1}], securityContext: {capabilities: {add: [a]}}, \
    resources: {requests: {cpu: 1, memory: 1Gi}, limits: {nvidia.com/gpu: 1}}";
const STORAGE: &str = "modelVersion: {storage: {localStorage: {path: /p, nodeName: node}}}, \
    cacheBackend: {name: c, mountPath: /c, dataset: {}, cacheEngine: {}}";

fn own_fields(kind: &str) -> &'static str {
    match kind {
        "kubeflow/PyTorchJob" => {
            "nprocPerNode: '2', elasticPolicy: {minReplicas: 1, maxReplicas: 2, rdzvPort: 1, \
             rdzvConf: [{key: k, value: v}], metrics: [{type: Pods}]}"
        }
        "kubeflow/TFJob" => "enableDynamicWorker: true, successPolicy: AllWorkers",
        "kubeflow/MPIJob" => "slotsPerWorker: 2, mainContainer: mpi",
        "kubedl/TFJob" | "kubedl/PyTorchJob" => STORAGE,
        "kubedl/XDLJob" => "minFinishWorkRate: 50, minFinishWorkNum: 1",
        "kubedl/MarsJob" => {
            "webHost: h, workerMemoryTuningPolicy: {spillDirs: [/s], workerCachePercentage: 9}"
        }
        _ => "",
    }
}

/// Valid manifests that use every feature between them.
fn originals() -> Vec<Sample> {
    let full = |(kind, _, roles): (&str, &str, &str)| {
        let last = roles.rsplit(' ').next().unwrap().trim_end_matches("=1");
        let job = sample(kind, roles)
            .spec(own_fields(kind))
            .role(last, "replicas: 1, template: {metadata: {labels: {a: b}, annotations: {c: d}}}")
            .pod_spec(last, POD)
            .container(last, CONTAINER)
            .annotate("slipway.dev/sidecar-grace", "5s");
        if kind.starts_with("kubeflow") {
            return job.spec("runPolicy: {backoffLimit: 1, schedulingPolicy: {minAvailable: 1}}");
        }
        job.spec("activeDeadlineSeconds: 9, cronPolicy: {schedule: '@daily', historyLimit: 1}")
            .role(last, "spotReplicaSpec: {spotReplicaNumber: 1, labels: {e: f}}")
            .annotate("kubedl.io/network-mode", "host")
            .configure("kubedl.io/tenancy", "tenant: t")
            .configure("kubedl.io/git-sync-config", "source: s, maxFailures: 1, envs: [{name: a}]")
            .configure(
                "kubedl.io/tensorboard-config",
                "ttlSecondsAfterJobFinished: 1, updateTimestamp: '2030-01-01T00:00:00Z', ingressSpec: {host: h}",
            )
    };
    let template =
        format!("template: {{spec: {{containers: [{{name: a, image: i, {CONTAINER}}}]}}}}");
    let legacy = ["gpus: 4, gpusPerNode: 2", "replicas: 2"]
        .map(|size| sample("kubedl/MPIJob", "").spec(size).spec(&template));
    KINDS.into_iter().map(full).chain(legacy).collect()
}

fn collect_pointers(value: &Value, pointer: String, all: &mut Vec<String>) {
    for (key, field) in value.as_object().into_iter().flatten() {
        collect_pointers(field, format!("{pointer}/{}", key.replace('/', "~1")), all);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        collect_pointers(item, format!("{pointer}/{index}"), all);
    }
    all.push(pointer);
}

fn mutate(root: &mut Value, odd: &[Value], rng: &mut Rng) {
    let mut pointers = Vec::new();
    collect_pointers(root, String::new(), &mut pointers);
    let target = root.pointer_mut(&rng.choice(pointers).unwrap()).unwrap();
    let embedded = target.as_str().and_then(|text| serde_json::from_str(text).ok());
    match (target, embedded) {
        (target, Some(mut annotation @ Value::Object(_))) if rng.bool() => {
            mutate(&mut annotation, odd, rng);
            *target = json!(annotation.to_string());
        }
        (Value::Object(fields), _) if rng.bool() => fields.retain(|_, _| rng.u8(..4) > 0),
        (Value::Array(items), _) if rng.bool() => items.extend_from_within(..),
        (target, _) => *target = rng.choice(odd).unwrap().clone(),
    }
}

/// Returns whether the manifest was accepted.
fn exercise(original: &Sample, damaged: &Sample, scheduler: Option<&str>) -> bool {
    redacted(&damaged.object);
    check_update(original.kind, &original.object, &damaged.object);
    let checked = damaged.check();
    assert_eq!(checked.job.is_none(), checked.problems.has_errors());
    let Some(job) = checked.job else { return false };

    let options = Options { gang_scheduler: scheduler.map(str::to_owned), ..Options::default() };
    assert_ne!(Objects(job.render(&options)).names("Pod"), "");
    let retry = Launch { attempt: 2, avoid_nodes: vec!["node".into()] };
    job.replicas().for_each(|replica| drop(job.pod(replica, &retry, &options)));
    job.requests();
    let now = Timestamp::from_second(1_900_000_000).unwrap();
    Objects::at(&job, Stage::Finished { succeeded: true, at: now }, 0, &options);
    if let Some(cron) = job.cron() {
        cron.latest_due(Timestamp::UNIX_EPOCH, now);
        job.scheduled_run(&damaged.object, now);
    }
    true
}

#[test]
fn a_damaged_manifest_is_refused_or_rendered() {
    let (originals, odd) = (originals(), yaml(ODD_VALUES));
    originals.iter().for_each(|original| drop(original.job()));
    let mut accepted = 0;
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        let original = rng.choice(&originals).unwrap();
        let mut damaged = original.clone();
        for _ in 0..rng.u8(1..=3) {
            mutate(&mut damaged.object, odd.as_array().unwrap(), &mut rng);
        }
        let scheduler = rng.choice([None, Some("volcano"), Some("kube-coscheduler")]).flatten();
        match catch_unwind(AssertUnwindSafe(|| exercise(original, &damaged, scheduler))) {
            Ok(was_accepted) => accepted += u64::from(was_accepted),
            Err(_) => panic!("seed {seed}: {}", damaged.object),
        }
    }
    assert!((ROUNDS / 10..ROUNDS * 9 / 10).contains(&accepted), "{accepted} were accepted");
}
