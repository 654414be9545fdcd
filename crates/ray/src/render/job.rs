//! A RayJob's cluster, and its submitter as a pod or as a sidecar of the head.

use serde::Deserialize;
use serde_json::{Value, json};
use slipway_resources::claim::Grant;
use slipway_resources::kinds::annotation::ATTEMPT;
use slipway_resources::ray::{
    RayClusterStatus, RayJobSpec, RayStatus, Run, SUBMITTER_CONTAINER, SUBMITTER_ROLE,
    SubmissionMode, label,
};

use super::pod::set_default;
use super::{
    CREATED_BY, ParsedCluster, SUFFIX, objects_of, origin_labels, start, users_annotations,
};
use crate::auth::Auth;
use crate::json::{extend, pick, push};
use crate::observe::{Child, JobView, RayObject, own_annotation};
use crate::queue::HEAD_ROLE;
use crate::settings::DEFAULT_CLUSTER_DOMAIN;

const GATE_DIRECTORY: &str = "/etc/slipway";

/// One attempt of a job whose spec is valid.
pub struct Submission<'a> {
    pub job: &'a RayObject,
    pub spec: &'a RayJobSpec,
    pub run: &'a Run,
    pub grant: Option<&'a Grant>,
    pub domain: &'a str,
}

/// The objects that exist for a valid RayJob once it runs.
pub fn objects_of_job(manifest: &Value) -> Vec<Value> {
    let render = || {
        let job = &super::view::<JobView>(manifest)?.object;
        let spec = &RayJobSpec::deserialize(&job.spec).ok()?;
        let generated = format!("{}-{SUFFIX}", job.key.name);
        let run = &Run {
            number: 1,
            mode: spec.mode(),
            cluster: spec.selected_cluster().unwrap_or(&generated).to_owned(),
            id: spec.given_id().unwrap_or(&generated).to_owned(),
            ..Run::default()
        };
        let submission = Submission { job, spec, run, grant: None, domain: DEFAULT_CLUSTER_DOMAIN };
        let object = submission.cluster();
        // The submitter of an existing cluster depends on that cluster.
        let cluster = ParsedCluster::read(&object).filter(|_| spec.own_cluster().is_some())?;
        let mut objects = vec![object.manifest()];
        objects.extend(objects_of(&objects[0], None)?);
        objects.extend(submission.head_service(&cluster).map(|child| child.object));
        if run.mode == SubmissionMode::K8sJobMode {
            objects.push(submission.pod(&cluster, &format!("{}-submitter-{SUFFIX}", job.key.name)));
        }
        Some(objects)
    };
    render().unwrap_or_default()
}

impl Submission<'_> {
    /// The job's own cluster, as it is to be created.
    pub fn cluster(&self) -> RayObject {
        let mut cluster = self.job.clone();
        cluster.kind = RayClusterStatus::KIND;
        cluster.key.name.clone_from(&self.run.cluster);
        cluster.spec = cluster.spec["rayClusterSpec"].take();
        let labels = [
            (label::ORIGIN_NAME, self.job.key.name.clone()),
            (label::ORIGIN_KIND, self.job.kind.to_owned()),
            (label::SUBMISSION_MODE, self.run.mode.to_string()),
        ];
        cluster.labels.extend(labels.map(|(key, value)| (key.to_owned(), value)));
        let mut annotations = users_annotations(self.job);
        annotations.insert(own_annotation::FORMAT, own_annotation::CURRENT_FORMAT.into());
        annotations.insert(own_annotation::AUTH, Auth::Default.to_string());
        cluster.annotations = annotations.into_iter().map(|(key, it)| (key.into(), it)).collect();

        let Some(parsed) = ParsedCluster::read(&cluster) else { return cluster };
        let sidecar = (self.run.mode == SubmissionMode::SidecarMode).then(|| self.sidecar(&parsed));
        let head = &mut cluster.spec["headGroupSpec"]["template"]["spec"];
        self.add_flavor(HEAD_ROLE, head);
        if let Some(sidecar) = sidecar {
            let field = format!("metadata.annotations['{}']", own_annotation::MAY_SUBMIT);
            let file = json!({"path": "may-submit", "fieldRef": {"fieldPath": field}});
            let volume = json!({"name": SUBMITTER_CONTAINER, "downwardAPI": {"items": [file]}});
            push(&mut head["volumes"], volume);
            push(&mut head["containers"], sidecar);
            head["restartPolicy"] = "Never".into();
        }
        let groups = cluster.spec.get_mut("workerGroupSpecs").and_then(Value::as_array_mut);
        for group in groups.into_iter().flatten() {
            let role = group["groupName"].as_str().unwrap_or_default().to_lowercase();
            self.add_flavor(&role, &mut group["template"]["spec"]);
        }
        cluster
    }

    /// `<job>-head-svc`, which keeps its name from one attempt to the next.
    pub fn head_service(&self, cluster: &ParsedCluster) -> Option<Child> {
        let service = cluster.stable_head_service(self.job);
        (service.name() != cluster.head_service_name()).then_some(service)
    }

    /// The submitter's template, beside a head with this pod spec.
    pub fn template(&self, head: &Value) -> Value {
        self.spec.submitter_pod_template.clone().unwrap_or_else(|| {
            let mut spec = pick(head, &["imagePullSecrets"]);
            spec["containers"] = json!([default_container(&head["containers"][0])]);
            json!({"spec": spec})
        })
    }

    /// The submitter of `K8sJobMode`. Once Ray has the job, it only follows the log.
    pub fn pod(&self, cluster: &ParsedCluster, name: &str) -> Value {
        let template = self.template(&cluster.spec.head_group_spec.template["spec"]);
        let mut metadata = pick(&template["metadata"], &["labels", "annotations"]);
        let job = &self.job.key;
        extend(&mut metadata, json!({"name": name, "namespace": job.namespace}));
        extend(&mut metadata["labels"], origin_labels(self.job));
        let labels = json!({
            label::JOB_UID: self.job.meta.uid,
            label::SUBMITTER: "true",
            CREATED_BY: "kuberay-operator",
            // KubeRay's submitter belongs to a Job, and Ray's guides select it by these.
            "job-name": job.name,
            "batch.kubernetes.io/job-name": job.name,
        });
        extend(&mut metadata["labels"], labels);
        metadata["annotations"][ATTEMPT] = self.run.number.to_string().into();

        let mut spec = template["spec"].clone();
        // A restart in place would submit again, to a head that may have forgotten the first time.
        spec["restartPolicy"] = "Never".into();
        if let Some(grant) = self.grant {
            grant.place(SUBMITTER_ROLE, grant.node_of(SUBMITTER_ROLE, 0), &mut spec);
        }
        let container = &mut spec["containers"][0];
        if !self.spec.has_own_submitter() {
            let (host, port) = (cluster.head_host(self.domain), cluster.dashboard_port());
            extend(container, start::bash(&self.script(&host, port)));
        }
        self.configure(container, cluster);
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }

    /// It waits for an annotation on its pod, so that a head which replaces another submits nothing.
    fn sidecar(&self, cluster: &ParsedCluster) -> Value {
        let mut container = default_container(cluster.head_container());
        let script = self.script("127.0.0.1", cluster.dashboard_port());
        let gate = format!("until [ -s {GATE_DIRECTORY}/may-submit ]; do sleep 1; done");
        extend(&mut container, start::bash(&format!("{gate}\n{script}")));
        container["volumeMounts"] =
            json!([{"name": SUBMITTER_CONTAINER, "mountPath": GATE_DIRECTORY}]);
        self.configure(&mut container, cluster);
        container
    }

    fn configure(&self, container: &mut Value, cluster: &ParsedCluster) {
        set_default(container, "PYTHONUNBUFFERED", 1);
        super::pod::set_job_uid(container, &self.job.meta.uid);
        let address = cluster.dashboard_address(self.domain);
        // These come last, and so win over the template's.
        for (name, value) in
            [("RAY_DASHBOARD_ADDRESS", &address), ("RAY_JOB_SUBMISSION_ID", &self.run.id)]
        {
            push(&mut container["env"], json!({"name": name, "value": value}));
        }
        cluster.add_token(container);
        if container["terminationMessagePolicy"].is_null() {
            container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        }
    }

    fn script(&self, host: &str, port: u16) -> String {
        let address = format!("--address http://{host}:{port}");
        let id = &self.run.id;
        let mut lines = vec![
            // As process 1, bash would ignore the signal and could submit to the next head.
            "set -e; trap 'exit 143' TERM".to_owned(),
            format!(
                "until (: </dev/tcp/{host}/{port}) 2>/dev/null; do \
                 echo 'Waiting for the dashboard at {host}:{port}'; sleep 2; done"
            ),
        ];
        if self.run.submitted_at.is_none() {
            let options = submission_options(self.spec, &self.job.meta.uid).into_iter().map(
                |(field, value)| {
                    let flag = field.replace('_', "-");
                    let suffix =
                        if ["runtime_env", "metadata"].contains(&field) { "-json" } else { "" };
                    // Kubernetes reads `$$` as one `$`, and expands nothing after it.
                    let quoted = value.to_string().replace('\'', r"'\''").replace('$', "$$");
                    format!(" --{flag}{suffix} '{quoted}'")
                },
            );
            let (options, command) = (String::from_iter(options), self.spec.command());
            lines.push(format!(
                "ray job submit {address} --submission-id {id} --no-wait{options} -- {command}"
            ));
        }
        lines.push(format!("exec ray job logs {address} --follow {id}"));
        lines.join("\n")
    }

    fn add_flavor(&self, role: &str, pod_spec: &mut Value) {
        if let Some(flavor) = self.grant.and_then(|grant| grant.flavor_of(role)) {
            flavor.apply_to(pod_spec);
        }
    }
}

/// What a submission has besides its entrypoint and its id, by the names of Ray's API.
pub fn submission_options(spec: &RayJobSpec, job_uid: &str) -> Vec<(&'static str, Value)> {
    let mut metadata = json!(spec.metadata);
    // Two jobs may choose one id on one cluster, and each must know whether Ray took its own.
    if spec.given_id().is_some() && !spec.cluster_selector.is_empty() {
        metadata[label::JOB_UID] = job_uid.into();
    }
    let positive = |amount: Option<f64>| json!(amount.filter(|amount| *amount > 0.0));
    let mut options = vec![
        ("runtime_env", json!(spec.runtime_env().ok())),
        ("metadata", metadata),
        ("entrypoint_num_cpus", positive(spec.entrypoint_num_cpus)),
        ("entrypoint_num_gpus", positive(spec.entrypoint_num_gpus)),
        ("entrypoint_resources", json!(spec.custom_resources().ok())),
    ];
    options.retain(|(_, value)| !value.is_null() && *value != json!({}));
    options
}

/// It has the head's image, since Ray's client must match its server.
fn default_container(head: &Value) -> Value {
    let mut container = pick(head, &["image", "imagePullPolicy"]);
    container["name"] = SUBMITTER_CONTAINER.into();
    container["resources"] = json!({
        "requests": {"cpu": "500m", "memory": "200Mi"},
        "limits": {"cpu": "1", "memory": "1Gi"},
    });
    container
}
