//! A valid object of every kind that Slipway watches or lists, for the mutations to start from.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::{apps, networking, node, rbac, scheduling};
use kube::core::ApiResource;
use serde_json::{Value, json};
use slipway_resources::kinds::{Framework, Group, JOB_KINDS, JobKind};
use slipway_resources::schema::structural;
use slipway_resources::training::trainer::RuntimeKind;
use slipway_resources::{bento, notification, queue, ray};

use super::Tenant;
use super::isolation::LOOPBACK;

pub const TIME: &str = "2025-01-01T00:00:00Z";
/// The name of the valid job, Ray cluster and request that own the extreme children.
pub const PARENT: &str = "parent";
pub static PARENT_KIND: JobKind = JobKind { group: Group::Kubeflow, framework: Framework::Jax };

#[derive(Clone)]
pub struct Sample {
    /// Tells apart the samples of one kind, such as a job's pod and a Ray cluster's.
    pub title: String,
    pub resource: ApiResource,
    pub schema: &'static Value,
    /// Without a name or a namespace. Its status is written apart from the rest.
    pub object: Value,
    pub placement: Placement,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Cluster,
    /// Any of the tenant's namespaces.
    Anywhere,
    /// Beside the parent of this kind, which owns it.
    WithParent(&'static str),
    /// In the namespace that has the extreme quotas and limits.
    Limited,
}

fn custom(resource: ApiResource, placement: Placement, object: Value) -> Sample {
    static CRDS: LazyLock<Value> = LazyLock::new(|| json!(slipway_kinds::crds()));
    let title = format!("{}.{}", resource.plural, resource.group);
    let crd = CRDS.as_array().into_iter().flatten().find(|crd| crd["metadata"]["name"] == title);
    let schema = &crd.expect("the kind has a CRD")["spec"]["versions"][0]["schema"];
    Sample { title, resource, schema: &schema["openAPIV3Schema"], object, placement }
}

macro_rules! built_in {
    ($kind:ty, $title:expr, $placement:expr, $object:expr) => {{
        static SCHEMA: LazyLock<Value> = LazyLock::new(structural::<$kind>);
        let resource = ApiResource::erase::<$kind>(&());
        Sample {
            title: $title.into(),
            resource,
            schema: &SCHEMA,
            object: $object,
            placement: $placement,
        }
    }};
}

pub fn all(tenant: &Tenant) -> Vec<Sample> {
    let mut all = Vec::from_iter(JOB_KINDS.iter().map(|kind| job(kind, tenant)));
    all.extend([ray_service(tenant), ray_cluster(tenant), bento_request(tenant), bento()]);
    all.extend([ray_job(tenant), queue(tenant), notification(), training_runtime(tenant)]);
    all.extend(pods(tenant));
    all.extend(children());
    all.extend(cluster_objects(tenant));
    all
}

fn template(container: &str, tenant: &Tenant) -> Value {
    let amounts = json!({"cpu": "1m", "memory": "16Mi"});
    let container = json!({
        "name": container, "image": "busybox", "command": ["true"],
        "env": [{"name": "TOKEN", "value": tenant.canary}],
        "ports": [{"name": "extra", "containerPort": 8080}],
        "resources": {"requests": amounts},
    });
    json!({
        "metadata": {"labels": {"team": "a"}, "annotations": {"note": "a"}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 1},
    })
}

fn condition(type_: &str) -> Value {
    json!({"type": type_, "status": "True", "reason": "A", "message": "a", "lastTransitionTime": TIME})
}

fn record() -> Value {
    let step = |number: u32, event: &str, phase: &str| json!({"number": number, "event": event, "phase": phase, "reason": "A", "message": "a", "time": TIME});
    let transitions = [step(1, "created", "Pending"), step(2, "running", "Running")];
    json!({"phase": "Running", "reason": "A", "message": "a", "warnings": ["a"], "transitions": transitions})
}

fn job_status(role: &str) -> Value {
    let mut record = record();
    let pods = json!({role.to_lowercase(): {"count": 1, "each": {"cpu": "1m"}}});
    let grant = json!({"number": 1, "pods": pods, "since": TIME, "scheduleBy": TIME});
    record["claim"] =
        json!({"first": 1, "last": 1, "grant": grant, "terms": {"priority": 0, "graceSeconds": 1}});
    record["retries"] = json!(1);
    record["backoff"] = json!({"streak": 1, "until": TIME});
    record["disruptedAt"] = json!(TIME);
    record["roles"] = json!({role: {"succeeded": "1"}});
    record["attempts"] = json!([{
        "role": role, "index": 0, "number": 1, "pod": "a", "outcome": "Failed", "exitCode": 1,
        "reason": "Error", "message": "a", "startedAt": TIME, "finishedAt": TIME,
    }]);
    json!({
        "conditions": [condition("Running")], "replicaStatuses": {role: {"active": 1}},
        "startTime": TIME, "slipway": record,
    })
}

fn train_job(kind: &JobKind, tenant: &Tenant) -> Sample {
    let mut container = template("node", tenant)["spec"]["containers"][0].take();
    let trainer = json!({
        "numNodes": 1, "image": container["image"].take(), "command": container["command"].take(),
        "env": container["env"].take(), "resourcesPerNode": container["resources"].take(),
    });
    let pod = json!({"spec": {"terminationGracePeriodSeconds": 1, "nodeSelector": {}}});
    let jobs = json!([{"name": "node", "template": {"spec": {"template": pod}}}]);
    let set = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"replicatedJobs": jobs}});
    let spec = json!({
        "runtimeRef": {"name": "torch-distributed"}, "trainer": trainer, "activeDeadlineSeconds": 86_400,
        "runtimePatches": [{"manager": "a.io/a", "time": TIME, "trainingRuntimeSpec": {"template": set}}],
    });
    let mut status = job_status("node");
    status["jobsStatus"] = json!([{"name": "node", "active": 1}]);
    status["trainerStatus"] =
        json!({"lastUpdatedTime": TIME, "metrics": [{"name": "a", "value": "1"}]});
    custom(kind.api_resource(), Placement::Anywhere, json!({"spec": spec, "status": status}))
}

fn training_runtime(tenant: &Tenant) -> Sample {
    let metadata = json!({"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}});
    let job = json!({"metadata": metadata, "spec": {"template": template("node", tenant)}});
    let set = json!({"spec": {"replicatedJobs": [{"name": "node", "template": job}]}});
    let spec = json!({"mlPolicy": {"numNodes": 1, "torch": {}}, "template": set});
    custom(RuntimeKind::Namespaced.resource(), Placement::Anywhere, json!({"spec": spec}))
}

pub fn job(kind: &JobKind, tenant: &Tenant) -> Sample {
    let roles: &[&str] = match kind.framework {
        Framework::Jax | Framework::TensorFlow => &["Worker"],
        Framework::FromRuntime => return train_job(kind, tenant),
        Framework::Mpi => &["Launcher", "Worker"],
        Framework::Xdl => &["Worker", "Scheduler"],
        Framework::Mars => &["Scheduler", "Worker"],
        _ => &["Master"],
    };
    let container = match (kind.framework, kind.group) {
        (Framework::TensorFlow, _) => "tensorflow".to_owned(),
        (Framework::XgBoost, Group::KubeDl) => "xgboostjob".to_owned(),
        _ => kind.singular().replace("job", ""),
    };
    let role = json!({"replicas": 1, "template": template(&container, tenant)});
    let roles_field = Value::from_iter(roles.iter().map(|&name| (name, role.clone())));
    let mut spec = json!({kind.replica_field(): roles_field});
    let policy = if kind.group == Group::KubeDl { &mut spec } else { &mut spec["runPolicy"] };
    policy["backoffLimit"] = json!(1);
    policy["activeDeadlineSeconds"] = json!(86_400);
    policy["ttlSecondsAfterFinished"] = json!(86_400);
    let mut annotations = json!({
        "slipway.dev/force-replace-after": "10m", "slipway.dev/sidecar-grace": "5s",
        "slipway.dev/finish-grace": "5s", "slipway.dev/stall-timeout": "1h",
    });
    if kind.group == Group::KubeDl {
        let git = json!({"source": format!("http://{LOOPBACK}/a.git"), "maxFailures": 1});
        annotations["kubedl.io/git-sync-config"] = git.to_string().into();
    }
    if (kind.group, kind.framework) == (Group::KubeDl, Framework::TensorFlow) {
        let board =
            json!({"logDir": "/a", "ttlSecondsAfterJobFinished": 1, "updateTimestamp": TIME});
        annotations["kubedl.io/tensorboard-config"] = board.to_string().into();
    }
    let metadata = json!({"annotations": annotations});
    let object = json!({"metadata": metadata, "spec": spec, "status": job_status(roles[0])});
    Sample { title: kind.unique_name(), ..custom(kind.api_resource(), Placement::Anywhere, object) }
}

fn ray_spec(tenant: &Tenant) -> Value {
    let template = template("ray", tenant);
    json!({
        "rayVersion": "2.61.0",
        "headGroupSpec": {"rayStartParams": {"num-cpus": "1"}, "template": template},
        "workerGroupSpecs": [{"groupName": "small", "replicas": 1, "maxReplicas": 2, "template": template}],
    })
}

pub fn ray_cluster(tenant: &Tenant) -> Sample {
    let status = json!({
        "state": "ready", "desiredCPU": "1", "lastUpdateTime": TIME, "observedGeneration": 1,
        "stateTransitionTimes": {"ready": TIME}, "conditions": [condition("HeadPodReady")],
    });
    let object = json!({"spec": ray_spec(tenant), "status": status});
    custom(ray::cluster_resource(), Placement::Anywhere, object)
}

pub fn ray_service(tenant: &Tenant) -> Sample {
    let config = json!({"applications": [{"name": "a", "import_path": "a:b", "args": {"a": 1}}]});
    let mut record = record();
    record["startingSince"] = json!(TIME);
    record["unreachableSince"] = json!(TIME);
    let object = json!({
        "metadata": {
            "labels": {"app.kubernetes.io/managed-by": "kuberay-apiserver"},
            "annotations": {"ray.io/initializing-timeout": "1h"},
        },
        "spec": {"serveConfigV2": config.to_string(), "rayClusterConfig": ray_spec(tenant)},
        "status": {"conditions": [condition("Ready")], "lastUpdateTime": TIME, "slipway": record},
    });
    custom(ray::service_resource(), Placement::Anywhere, object)
}

pub fn ray_job(tenant: &Tenant) -> Sample {
    let rule =
        json!({"policy": "DeleteCluster", "condition": {"jobStatus": "FAILED", "ttlSeconds": 1}});
    let spec = json!({
        "entrypoint": "true", "runtimeEnvYAML": "env_vars: {A: a}", "metadata": {"a": "a"},
        "entrypointNumCpus": 1, "entrypointResources": r#"{"a":1}"#, "jobId": "a",
        "backoffLimit": 1, "activeDeadlineSeconds": 86_400, "preRunningDeadlineSeconds": 86_400,
        "submitterConfig": {"backoffLimit": 1}, "submitterPodTemplate": template("submit", tenant),
        "deletionStrategy": {"deletionRules": [rule]}, "rayClusterSpec": ray_spec(tenant),
    });
    let mut record = job_status("driver")["slipway"].take();
    record["pastAttempts"] = json!(1);
    record["inquiry"] = json!(1);
    record["run"] = json!({
        "number": 2, "mode": "K8sJobMode", "cluster": "a", "id": "a", "since": TIME,
        "head": {"pod": "a", "uid": "a", "restarts": 1, "session": "a"}, "submittedAt": TIME,
        "submitter": {"pod": "a", "number": 1, "failures": 1, "since": TIME, "endedAt": TIME},
        "workers": {"count": 1, "createdBy": TIME},
        "disruption": {"at": TIME, "reason": "A", "message": "a"},
    });
    let status = json!({
        "jobDeploymentStatus": "Running", "jobStatus": "RUNNING", "jobId": "a", "failed": 1,
        "rayClusterName": "a", "startTime": TIME, "rayJobInfo": {"startTime": TIME}, "slipway": record,
    });
    custom(ray::job_resource(), Placement::Anywhere, json!({"spec": spec, "status": status}))
}

pub fn bento_request(tenant: &Tenant) -> Sample {
    let mut record = record();
    record["startedAt"] = json!(TIME);
    record["retries"] = json!(1);
    let spec = json!({
        "bentoTag": "a:v1", "downloadUrl": format!("http://{LOOPBACK}/a.bento"),
        "imageBuildTimeout": 60_000_000_000_i64, "buildArgs": ["A=a"],
        "imageBuilderContainerResources": {"requests": {"cpu": "1m"}},
        "imageBuilderExtraContainerEnv": [{"name": "TOKEN", "value": tenant.canary}],
    });
    let status = json!({
        "conditions": [condition("ImageExists")], "imageBuilderPodStatus": {"phase": "Running"},
        "slipway": record,
    });
    custom(bento::request_resource(), Placement::Anywhere, json!({"spec": spec, "status": status}))
}

fn bento() -> Sample {
    let manifest = json!({"extraPorts": [{"containerPort": 1}]});
    let spec = json!({"tag": "a:v1", "image": format!("{LOOPBACK}/a"), "manifest": manifest});
    let object = json!({"spec": spec, "status": {"ready": true}});
    custom(bento::bento_resource(), Placement::Anywhere, object)
}

pub fn queue(tenant: &Tenant) -> Sample {
    let spec = json!({
        "namespaces": [tenant.limited()], "pool": tenant.name, "weight": 1,
        "quota": {"cpu": "1", "memory": "1Gi"}, "borrowingLimit": {"cpu": "1"},
        "flavors": [{"name": "a", "quota": {"extreme.invalid/gpu": 1}}],
        "budgets": [{"resource": "cpu", "hours": 100, "period": "day"}],
    });
    let status = json!({"state": "Active", "admitted": 1, "message": "a"});
    custom(queue::api_resource(), Placement::Cluster, json!({"spec": spec, "status": status}))
}

fn notification() -> Sample {
    let selector = json!({"matchLabels": {"team": "a"}});
    let spec =
        json!({"url": format!("http://{LOOPBACK}/"), "events": ["failed"], "selector": selector});
    let status = json!({"delivered": 1, "failures": 1, "nextAttemptTime": TIME, "lastError": "a"});
    custom(
        notification::api_resource(),
        Placement::Anywhere,
        json!({"spec": spec, "status": status}),
    )
}

fn replica_labels() -> Value {
    let keys = PARENT_KIND.labels();
    json!({
        keys.operator: PARENT_KIND.operator_name(), keys.job_name: PARENT,
        keys.replica_type: "worker", keys.replica_index: "1",
    })
}

fn pods(tenant: &Tenant) -> [Sample; 3] {
    let pod = |title: &str, parent, container: &str, metadata: Value| {
        let ended = json!({
            "exitCode": 1, "reason": "Error", "message": "a", "startedAt": TIME, "finishedAt": TIME,
        });
        let state = json!({
            "name": container, "image": "busybox", "imageID": "", "ready": false, "restartCount": 1,
            "state": {"running": {"startedAt": TIME}}, "lastState": {"terminated": ended},
        });
        let status = json!({
            "phase": "Running", "message": "a", "startTime": TIME,
            "conditions": [condition("Ready")], "containerStatuses": [state],
        });
        let spec = template(container, tenant)["spec"].take();
        let object = json!({"metadata": metadata, "spec": spec, "status": status});
        built_in!(core::Pod, title, Placement::WithParent(parent), object)
    };
    let replica = json!({
        "labels": replica_labels(), "finalizers": ["slipway.dev/outcome"],
        "annotations": {"slipway.dev/attempt": "1", "slipway.dev/retries": "0"},
    });
    let worker = json!({"labels": {
        ray::label::CLUSTER: PARENT, ray::label::NODE_TYPE: "worker", ray::label::GROUP: "small",
        ray::label::REPLICA_INDEX: "1",
    }});
    let build =
        json!({"labels": {bento::label::IS_BUILDER: "true", bento::label::REQUEST: PARENT}});
    [
        pod("a job's pods", "JAXJob", "jax", replica),
        pod("Ray's pods", "RayCluster", "ray", worker),
        pod("build pods", "BentoRequest", "builder", build),
    ]
}

fn children() -> [Sample; 9] {
    let of_job = Placement::WithParent("JAXJob");
    let of_ray = Placement::WithParent("RayCluster");
    let applied = json!({"spec": {"selector": {"a": "b"}}}).to_string();
    let ray_child = |mut object: Value| {
        object["metadata"] = json!({
            "labels": {"slipway.dev/ray": "true"}, "annotations": {"slipway.dev/applied": applied},
        });
        object
    };
    let port = json!({"name": "a", "port": 1, "targetPort": 1});
    let service = json!({"clusterIP": "None", "selector": {"a": "b"}, "ports": [port]});
    let replica_service = json!({"metadata": {"labels": replica_labels()}, "spec": service});
    let extra = json!({"metadata": {"labels": {"slipway.dev/job": PARENT}}, "data": {"a": "a"}});
    let compute = json!({
        "metadata": {"labels": {"ray.io/config-type": "compute-template"}},
        "data": {"cpu": "1", "memory": "1", "extended_resources": r#"{"a":1}"#, "tolerations": "[]"},
    });
    let role = json!({"rules": [{"apiGroups": ["a"], "resources": ["a"], "verbs": ["get"]}]});
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "a"},
        "subjects": [{"kind": "ServiceAccount", "name": "a"}],
    });
    let backend = json!({"service": {"name": "a", "port": {"number": 1}}});
    let ingress = json!({"spec": {"defaultBackend": backend}});
    [
        built_in!(core::Service, "a job's Services", of_job, replica_service),
        built_in!(core::ConfigMap, "a job's ConfigMaps", of_job, extra),
        built_in!(core::ConfigMap, "compute templates", Placement::Anywhere, compute),
        built_in!(core::Service, "Ray's Services", of_ray, ray_child(json!({"spec": service}))),
        built_in!(core::ServiceAccount, "Ray's accounts", of_ray, ray_child(json!({}))),
        built_in!(rbac::v1::Role, "Ray's Roles", of_ray, ray_child(role)),
        built_in!(rbac::v1::RoleBinding, "Ray's RoleBindings", of_ray, ray_child(binding)),
        built_in!(networking::v1::Ingress, "Ray's Ingresses", of_ray, ray_child(ingress)),
        built_in!(core::Event, "Events", of_ray, event()),
    ]
}

/// The rest of `involvedObject` is filled in with the owner.
fn event() -> Value {
    json!({
        "involvedObject": {"name": PARENT}, "reason": "A", "message": "a", "type": "Warning",
        "count": 1, "firstTimestamp": TIME, "lastTimestamp": TIME,
    })
}

fn cluster_objects(tenant: &Tenant) -> [Sample; 7] {
    let amounts = json!({"cpu": "100", "pods": "100"});
    let taint = json!({"key": "a", "effect": "NoSchedule", "timeAdded": TIME});
    let node = json!({
        "spec": {"taints": [taint]},
        "status": {"capacity": amounts, "allocatable": amounts, "conditions": [condition("Ready")]},
    });
    let namespace = json!({"status": {"phase": "Active", "conditions": [condition("A")]}});
    let quota =
        json!({"spec": {"hard": amounts}, "status": {"hard": amounts, "used": {"pods": "1"}}});
    let range =
        json!({"spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": "1m"}}]}});
    let runtime = json!({"handler": "a", "overhead": {"podFixed": {"cpu": "1m"}}});
    let deployment = json!({
        "spec": {"replicas": 0, "selector": {"matchLabels": {"team": "a"}}, "template": template("a", tenant)},
        "status": {"observedGeneration": 1, "conditions": [condition("Available")]},
    });
    [
        built_in!(core::Namespace, "Namespaces", Placement::Cluster, namespace),
        built_in!(core::Node, "Nodes", Placement::Cluster, node),
        built_in!(core::ResourceQuota, "ResourceQuotas", Placement::Limited, quota),
        built_in!(core::LimitRange, "LimitRanges", Placement::Limited, range),
        built_in!(
            scheduling::v1::PriorityClass,
            "PriorityClasses",
            Placement::Cluster,
            json!({"value": 1})
        ),
        built_in!(node::v1::RuntimeClass, "RuntimeClasses", Placement::Cluster, runtime),
        built_in!(apps::v1::Deployment, "Deployments", Placement::Anywhere, deployment),
    ]
}
