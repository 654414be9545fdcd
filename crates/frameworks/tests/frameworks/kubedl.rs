//! KubeDL's extras, other than its schedules.

use jiff::Timestamp;
use slipway_frameworks::{Options, Stage, redacted};

use crate::sample::{Objects, Sample, assert_env, assert_has, sample};

const GIT_SYNC: &str = "kubedl.io/git-sync-config";
const TENSORBOARD: &str = "kubedl.io/tensorboard-config";

fn tensorflow() -> Sample {
    sample("kubedl/TFJob", "Worker=3")
}

/// What is wanted at the time `now` of a job that ended at the time 1,000.
fn after_end(sample: &Sample, succeeded: bool, now: i64) -> Objects {
    let stage = Stage::Finished { succeeded, at: Timestamp::from_second(1000).unwrap() };
    Objects::at(&sample.job(), stage, now, &Options::default())
}

#[test]
fn the_highest_indexes_are_the_spot_replicas() {
    let spot = "spotReplicaSpec: {spotReplicaNumber: 2, priorityClassName: low, labels: {a: b}}";
    let objects = tensorflow().role("Worker", spot).render();
    for (index, class, label) in [(0, "null", "null"), (1, "low", "b"), (2, "low", "b")] {
        let expected =
            format!("metadata: {{labels: {{a: {label}}}}}, spec: {{priorityClassName: {class}}}");
        assert_has(objects.get("Pod", &format!("j-worker-{index}")), &expected);
    }
}

#[test]
fn git_sync_clones_into_each_containers_working_directory() {
    let job = tensorflow().container("Worker", "workingDir: /app/, resources: {limits: {cpu: 1}}");
    let objects = job
        .clone()
        .configure(GIT_SYNC, "source: 'https://git.example/a/code.git', sshFile: /k")
        .render();
    let init = &objects.pod_spec("j-worker-0")["initContainers"][0];
    assert_has(
        init,
        "name: git-sync-code, image: 'kubedl/git-sync:v1', resources: {limits: {cpu: 1}}, volumeMounts: [{name: git-sync, mountPath: /code}]",
    );
    assert_env(
        init,
        "GIT_SYNC_ONE_TIME=true GIT_SYNC_REPO=https://git.example/a/code.git GIT_SYNC_ROOT=/code \
         GIT_SYNC_DEST=code GIT_SYNC_MAX_SYNC_FAILURES=3 GIT_SYNC_BRANCH GIT_SSH_KEY_FILE",
    );
    assert_has(
        objects.container("j-worker-0"),
        "volumeMounts: [{name: git-sync, mountPath: /app/code, subPath: code}]",
    );

    let all = "source: s, rootPath: /r, destPath: d, maxFailures: 1, branch: b, revision: v, \
        depth: '2', ssh: true, sshFile: /k, user: u, password: p, envs: [{name: A, value: B}]";
    assert_env(
        &job.configure(GIT_SYNC, all).render().pod_spec("j-worker-0")["initContainers"][0],
        "A=B GIT_SYNC_ROOT=/r GIT_SYNC_DEST=d GIT_SYNC_MAX_SYNC_FAILURES=1 GIT_SYNC_BRANCH=b \
         GIT_SYNC_REV=v GIT_SYNC_DEPTH=2 GIT_SYNC_SSH=true GIT_SSH_KEY_FILE=/k \
         GIT_SYNC_USERNAME=u GIT_SYNC_PASSWORD=p",
    );
}

#[test]
fn git_syncs_password_reaches_neither_history_nor_a_message() {
    for config in [
        r#"{"source": "s", "password": "hunter2"}"#,
        r#"{"source": "s", "Password": "hunter2"}"#,
        r#"{"source": "s", "password": ["hunter2"]}"#,
        r#"{"source": "https://me:hunter2@git.example/a"}"#,
        r#"{"source": "s", "envs": [{"name": "GIT_SYNC_PASSWORD", "value": "hunter2"}]}"#,
        r#"{"source": "s", "password": "hunter2""#,
    ] {
        let job = tensorflow()
            .annotate(GIT_SYNC, config)
            .annotate("kubectl.kubernetes.io/last-applied-configuration", config);
        let kept = redacted(&job.object);
        let checked = job.check();
        assert_eq!(kept["spec"], job.object["spec"]);
        let shown = format!("{kept} {:?}", checked.problems);
        assert!(shown.contains("REDACTED") && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn on_the_hosts_network_a_pod_binds_its_own_port_and_peers_dial_the_declared_one() {
    for (kind, roles, pod, declared, variable) in [
        ("kubedl/TFJob", "PS Worker=2", "j-worker-1", 2222, "TF_CONFIG"),
        ("kubedl/PyTorchJob", "Master Worker", "j-master-0", 23456, "MASTER_PORT"),
        ("kubedl/XGBoostJob", "Master Worker", "j-master-0", 9999, "MASTER_PORT"),
        ("kubedl/XDLJob", "PS Worker", "j-ps-0", 2222, "XDL_CONFIG"),
        ("kubedl/MarsJob", "Scheduler Worker", "j-scheduler-0", 11111, "MARS_BIND_PORT"),
    ] {
        let objects = sample(kind, roles).annotate("kubedl.io/network-mode", "host").render();
        let own = objects.container(pod)["ports"][0]["containerPort"].as_u64().unwrap();
        assert!((20_000..30_000).contains(&own), "{own}");
        let ports = format!("containers: [{{ports: [{{hostPort: {own}}}]}}]");
        assert_has(
            objects.pod_spec(pod),
            &format!("hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet, {ports}"),
        );
        let service = format!("clusterIP: null, ports: [{{port: {declared}, targetPort: {own}}}]");
        assert_has(&objects.get("Service", pod)["spec"], &service);

        let told =
            |pod, port: u64| objects.config(pod, variable).to_string().contains(&port.to_string());
        assert!(told(pod, own) && !told("j-worker-0", own), "{kind}");
    }
}

#[test]
fn tenancy_goes_to_history_and_never_stops_a_job() {
    let details = tensorflow().configure("kubedl.io/tenancy", "tenant: t, user: u").job().details();
    assert_eq!(format!("{details:?}"), r#"{"tenant": "t", "user": "u"}"#);
    let broken = tensorflow().annotate("kubedl.io/tenancy", "{");
    assert!(broken.job().details().is_empty());
    assert_eq!(broken.check().problems.warnings().count(), 1);
}

#[test]
fn tensorboard_copies_the_leaders_pod_and_is_no_replica() {
    let config =
        "logDir: /logs, ingressSpec: {host: board.example, pathPrefix: /tb/, annotations: {a: b}}";
    let objects = sample("kubedl/TFJob", "Chief Worker")
        .container("Chief", "image: chief, resources: {limits: {nvidia.com/gpu: 1}}")
        .configure(TENSORBOARD, config)
        .render();
    let [pod, service, ingress] =
        ["Pod", "Service", "Ingress"].map(|kind| objects.get(kind, "j-tensorboard-0"));
    assert_has(&pod["metadata"]["labels"], "replica-type: tensorboard, group-name: null");
    assert_has(
        &pod["spec"],
        "restartPolicy: Always, containers: [{name: tensorboard, image: chief, resources: null}]",
    );
    assert_env(&pod["spec"]["containers"][0], "NVIDIA_VISIBLE_DEVICES=");
    assert!(pod["metadata"]["annotations"][TENSORBOARD].as_str().unwrap().contains("/logs"));
    let command = pod["spec"]["containers"][0]["command"].to_string();
    assert!(
        command.contains(r#""tensorboard.main","--logdir=/logs","--path_prefix=/tb/ns/j""#),
        "{command}"
    );
    assert_has(
        &service["spec"],
        "clusterIP: None, ports: [{port: 6006}], selector: {job-name: j, replica-type: tensorboard}",
    );
    assert_has(
        ingress,
        "metadata: {annotations: {a: b}, labels: {job-name: j}}, \
         spec: {rules: [{host: board.example, http: {paths: [{path: /tb/ns/j, pathType: Prefix}]}}]}",
    );
}

#[test]
fn tensorboard_outlives_the_job_by_its_time_to_live() {
    for (config, end) in [
        ("", 1000),
        ("ttlSecondsAfterJobFinished: 60", 1060),
        ("ttlSecondsAfterJobFinished: 60, updateTimestamp: '1970-01-01T01:00:00Z'", 3660),
    ] {
        let job = tensorflow().configure(TENSORBOARD, &format!("logDir: /l, {config}"));
        assert_eq!(
            [end - 1, end].map(|now| after_end(&job, false, now).0.len()),
            [2, 0],
            "{config}"
        );
    }
}

#[test]
fn a_models_storage_is_mounted() {
    for (storage, volume) in [
        ("localStorage: {path: /h, mountPath: /m}", "hostPath: {path: /h}"),
        ("nfs: {server: s, path: /h, mountPath: /m}", "nfs: {server: s, path: /h}"),
    ] {
        let objects =
            tensorflow().spec(&format!("modelVersion: {{storage: {{{storage}}}}}")).render();
        assert_has(
            objects.pod_spec("j-worker-0"),
            &format!("volumes: [{{name: modelvolume, {volume}}}]"),
        );
        assert_has(
            objects.container("j-worker-0"),
            "volumeMounts: [{name: modelvolume, mountPath: /m}]",
        );
        assert_env(objects.container("j-worker-0"), "KUBEDL_MODEL_PATH=/m");
        assert_eq!(objects.names("ModelVersion"), "");
    }
}

#[test]
fn success_makes_a_model_version_that_names_the_writers_node() {
    let model = "modelVersion: {modelName: m, storage: {localStorage: {path: /h, nodeName: any}}}";
    for (kind, node) in [("kubedl/TFJob", "worker-node"), ("kubedl/PyTorchJob", "master-node")] {
        let job = sample(kind, "Master Worker").spec(model);
        let spec =
            format!("modelName: m, createdBy: j, storage: {{localStorage: {{nodeName: {node}}}}}");
        let expected = format!("metadata: {{ownerReferences: null}}, spec: {{{spec}}}");
        assert_has(after_end(&job, true, 1000).get("ModelVersion", "mv-j-0a1b2"), &expected);
        assert_eq!(after_end(&job, false, 1000).names("ModelVersion"), "");
    }
}

#[test]
fn a_cache_is_mounted_and_is_made_if_it_is_described() {
    let described = "dataset: {dataSources: [{location: l}]}, cacheEngine: {fluid: {}}";
    for (more, made) in [("", ""), (described, "c")] {
        let objects = tensorflow()
            .spec(&format!("cacheBackend: {{name: c, mountPath: /c, {more}}}"))
            .render();
        assert_eq!(objects.names("CacheBackend"), made);
        assert_has(
            objects.pod_spec("j-worker-2"),
            "volumes: [{name: cachevolume, persistentVolumeClaim: {claimName: c}}]",
        );
        assert_has(
            objects.container("j-worker-2"),
            "volumeMounts: [{name: cachevolume, mountPath: /c}]",
        );
        assert_env(objects.container("j-worker-2"), "KUBEDL_CACHE_NAME=c");
    }
}
