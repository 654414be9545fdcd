//! What all thirteen kinds have: names, labels, ports, Services, defaults and a start order.

use serde_json::json;
use slipway_frameworks::{Launch, Options};
use slipway_resources::json::items;

use crate::sample::{KINDS, UID, assert_env, assert_has, sample, yaml};

#[test]
fn roles_have_their_default_restart_policy_and_start_order() {
    let expected = [
        "Master OnFailure, Worker OnFailure",
        "PS Never, Chief Never, Worker Never, Evaluator Never",
        "Worker Never, Launcher Never after Worker",
        "Master Never, Worker Never",
        "Worker Never",
        "Master OnFailure, Worker OnFailure",
        "Master ExitCode, Worker OnFailure after Master",
        "PS ExitCode, Chief ExitCode after PS, Worker ExitCode after PS, Evaluator ExitCode after PS",
        "Worker Never, Launcher Never after Worker",
        "Master Never, Worker Never after Master",
        "PS Never, Scheduler Never, Worker Never, ExtendRole Never",
        "Scheduler Never, WebService Always after Scheduler, Worker ExitCode after Scheduler",
        "Master Never",
    ];
    for ((kind, _, roles), expected) in KINDS.into_iter().zip(expected) {
        let job = sample(kind, roles).job();
        let described = job.roles.iter().map(|role| {
            assert_eq!(role.replicas, 1, "{kind} {}", role.name);
            let after =
                role.after.first().map(|it| format!(" after {}", it.role)).unwrap_or_default();
            format!("{} {:?}{after}", role.name, role.restart)
        });
        assert_eq!(Vec::from_iter(described).join(", "), expected, "{kind}");
    }
    assert_eq!(sample("kubeflow/MPIJob", "Launcher Worker").job().total_replicas(), 1);
}

#[test]
fn pods_and_services_have_upstreams_names_and_ports() {
    const PAIR: &str = "j-master-0 j-worker-0";
    const TF: &str = "j-chief-0 j-evaluator-0 j-ps-0 j-worker-0";
    const XDL: &str = "j-extendrole-0 j-ps-0 j-scheduler-0 j-worker-0";
    const MARS: &str = "j-scheduler-0 j-webservice-0 j-worker-0";
    // Pods, Services, their port, and the pod labelled as the master.
    let expected = [
        (PAIR, PAIR, "pytorchjob-port", 23456, "j-master-0"),
        (TF, TF, "tfjob-port", 2222, "j-chief-0"),
        ("j-launcher j-worker-0", "", "", 0, "j-launcher"),
        (PAIR, PAIR, "xgboostjob-port", 9999, "j-master-0"),
        ("j-worker-0", "j-worker-0", "jaxjob-port", 6666, "j-worker-0"),
        (PAIR, PAIR, "master", 36543, "j-master-0"),
        (PAIR, "j-master-0", "pytorchjob-port", 23456, "j-master-0"),
        (TF, TF, "tfjob-port", 2222, "j-chief-0"),
        ("j-launcher-0 j-worker-0", "", "", 0, ""),
        (PAIR, PAIR, "xgboostjob-port", 9999, "j-master-0"),
        (XDL, XDL, "xdljob-port", 2222, ""),
        (MARS, MARS, "mars-port", 11111, ""),
        ("elasticdl-j-master", "", "", 0, "elasticdl-j-master"),
    ];
    for ((kind, _, roles), (pods, services, port, number, master)) in
        KINDS.into_iter().zip(expected)
    {
        let objects = sample(kind, roles).render();
        assert_eq!([objects.names("Pod"), objects.names("Service")], [pods, services], "{kind}");
        for name in services.split_whitespace() {
            let spec = &objects.get("Service", name)["spec"];
            assert_has(
                spec,
                &format!("clusterIP: None, ports: [{{name: {port}, port: {number}}}]"),
            );
            assert_eq!(
                objects.container(name)["ports"],
                json!([{"name": port, "containerPort": number}])
            );
        }
        let key =
            if kind.starts_with("kubedl") { "job-role" } else { "training.kubeflow.org/job-role" };
        let leads = |pod: &&str| objects.get("Pod", pod)["metadata"]["labels"][key] == "master";
        assert_eq!(String::from_iter(pods.split(' ').filter(leads)), master, "{kind}");
    }
}

#[test]
fn the_job_owns_all_that_it_gets() {
    for (kind, _, roles) in KINDS {
        let sample = sample(kind, roles);
        let owner = json!([{
            "apiVersion": sample.object["apiVersion"], "kind": sample.object["kind"],
            "name": "j", "uid": UID, "controller": true, "blockOwnerDeletion": true,
        }]);
        for object in sample.render().0 {
            assert_eq!(object["metadata"]["ownerReferences"], owner, "{object}");
            assert_eq!(object["metadata"]["namespace"], "ns");
        }
    }
}

#[test]
fn a_service_selects_its_pod_by_the_groups_four_labels() {
    let kubedl =
        "group-name: training.kubedl.io, job-name: j, replica-type: ps, replica-index: '1'";
    let kubeflow = "training.kubeflow.org/operator-name: tfjob-controller, \
        training.kubeflow.org/job-name: j, training.kubeflow.org/replica-type: ps, \
        training.kubeflow.org/replica-index: '1'";
    for (kind, labels) in [("kubedl/TFJob", kubedl), ("kubeflow/TFJob", kubeflow)] {
        let objects = sample(kind, "ps=2 Worker").render();
        let labels = yaml(&format!("{{{labels}}}"));
        assert_eq!(objects.get("Pod", "j-ps-1")["metadata"]["labels"], labels);
        assert_eq!(objects.get("Service", "j-ps-1")["spec"]["selector"], labels);
    }
    let launcher = sample("kubeflow/MPIJob", "Launcher").render();
    assert_has(
        &launcher.get("Pod", "j-launcher")["metadata"],
        "labels: {training.kubeflow.org/replica-index: null}",
    );
}

#[test]
fn the_template_reaches_the_pod_and_our_values_override_it() {
    let objects = sample("kubedl/PyTorchJob", "Master")
        .annotate("of-the-job", "x")
        .role("Master", "template: {metadata: {name: other, labels: {a: b, job-name: mine}, annotations: {c: d}, finalizers: [e/f]}}")
        .pod_spec("Master", "restartPolicy: Always, newerThanUs: 1")
        .container("Master", "env: [{name: RANK, value: '9'}]")
        .render();
    let pod = objects.get("Pod", "j-master-0");
    assert_has(
        &pod["metadata"],
        "labels: {a: b, job-name: j}, annotations: {c: d, of-the-job: null}, finalizers: [e/f]",
    );
    assert_has(
        &pod["spec"],
        "restartPolicy: Never, newerThanUs: 1, hostname: null, subdomain: null",
    );
    assert_env(objects.container("j-master-0"), "RANK=0 SLIPWAY_ATTEMPT=1");
}

#[test]
fn addresses_use_the_declared_port_and_only_kubeflow_serves_the_others() {
    let ports = "ports: [{name: pytorchjob-port, containerPort: 7}, {containerPort: 8}]";
    for (kind, served) in [
        ("kubedl/PyTorchJob", "{port: 7}"),
        ("kubeflow/PyTorchJob", "{port: 7}, {name: tcp-8, port: 8}"),
    ] {
        let objects = sample(kind, "Master Worker").container("Master", ports).render();
        assert_env(objects.container("j-worker-0"), "MASTER_PORT=7");
        assert_has(&objects.get("Service", "j-master-0")["spec"], &format!("ports: [{served}]"));
    }
}

#[test]
fn run_policies_have_each_kinds_defaults_and_are_read_from_its_place() {
    let described = |kind, roles, fields| {
        let policy = sample(kind, roles).spec(fields).job().policy;
        let time_to_live = policy.time_to_live.map(|time| time.as_secs());
        format!("{:?} {time_to_live:?} {:?}", policy.clean_pods, policy.backoff_limit)
    };
    let flat = "cleanPodPolicy: All, ttlSecondsAfterFinished: 0, backoffLimit: 3";
    let nested = format!("runPolicy: {{{flat}}}");
    for (kind, _, roles) in KINDS {
        let default = match kind {
            "kubedl/TFJob" | "kubedl/MPIJob" => "Running None None",
            "kubedl/XDLJob" => "Running None Some(20)",
            "kubedl/XGBoostJob" => "None Some(100) None",
            _ => "None None None",
        };
        assert_eq!(described(kind, roles, ""), default, "{kind}");
        let fields = if kind.starts_with("kubedl") { flat } else { &nested };
        assert_eq!(described(kind, roles, fields), "All Some(0) Some(3)", "{kind}");
    }
    let both = "cleanPodPolicy: All, runPolicy: {cleanPodPolicy: None, backoffLimit: 1}";
    assert_eq!(described("kubedl/MPIJob", "Launcher", both), "All None Some(1)");
    assert_eq!(described("kubeflow/MPIJob", "Launcher", both), "None None Some(1)");
}

#[test]
fn three_kinds_can_be_scaled() {
    for (kind, _, roles) in KINDS {
        let job = sample(kind, roles).job();
        let scalable =
            ["kubeflow/PyTorchJob", "kubeflow/JAXJob", "kubeflow/PaddleJob"].contains(&kind);
        let selector = job.scale_selector(job.roles.last().unwrap());
        assert_eq!(selector.is_some(), scalable, "{kind}");
        assert!(selector.is_none_or(|selector| selector.ends_with("/replica-type=worker")));
    }
}

#[test]
fn every_container_of_every_kind_knows_its_jobs_uid() {
    for (kind, _, roles) in KINDS {
        let objects = sample(kind, roles).render();
        for pod in objects.names("Pod").split(' ').map(|name| objects.pod_spec(name)) {
            for container in items(&pod["initContainers"]).iter().chain(items(&pod["containers"])) {
                assert_env(container, &format!("SLIPWAY_JOB_UID={UID}"));
            }
        }
    }
}

#[test]
fn a_later_attempt_knows_its_number_and_avoids_the_node_that_failed() {
    let job = sample("kubeflow/JAXJob", "Worker").job();
    let launch = Launch { attempt: 3, avoid_nodes: vec!["bad".into()], ..Launch::default() };
    let pod = job.pod(job.roles[0].replica(0), &launch, &Options::default());
    assert_env(&pod["spec"]["containers"][0], "SLIPWAY_ATTEMPT=3");
    let preference =
        "preference: {matchFields: [{key: metadata.name, operator: NotIn, values: [bad]}]}";
    let preferred = format!("preferredDuringSchedulingIgnoredDuringExecution: [{{{preference}}}]");
    assert_has(&pod["spec"]["affinity"]["nodeAffinity"], &preferred);
}

#[test]
fn an_excluded_node_is_taken_out_of_each_of_the_users_terms() {
    use serde_json::{Value, json};
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let terms_with = |field: &str, value: Value| {
        let fields = format!("{field}: {value}");
        let job = sample("kubeflow/JAXJob", "Worker").pod_spec("Worker", &fields).job();
        let launch = Launch { exclude_nodes: vec!["bad".into()], ..Launch::default() };
        let pod = job.pod(job.roles[0].replica(0), &launch, &Options::default());
        pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].clone()
    };
    let name =
        |operator, node| json!({"key": "metadata.name", "operator": operator, "values": [node]});
    let (ours, theirs) = (name("NotIn", "bad"), name("In", "a"));
    let zone = json!([{"key": "zone", "operator": "Exists"}]);
    let terms = json!([{"matchExpressions": zone}, {"matchFields": [theirs]}, {}]);
    assert_eq!(
        terms_with("affinity", json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})),
        json!([{"matchExpressions": zone, "matchFields": [ours]}, {"matchFields": [theirs, ours]}, {}])
    );
    assert_eq!(terms_with("affinity", json!({})), json!([{"matchFields": [ours]}]));
    assert_eq!(terms_with("nodeName", json!("bad")), Value::Null);
}
