//! Validation of RayJobs.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Value, json};
use strum::VariantNames;

use super::check::{MAX_OWNER_NAME, Validator};
use super::spec::MANAGERS;
use super::{
    Deletion, DeletionRule, DeletionStrategy, RayClusterSpec, RayJobSpec, SUBMITTER_CONTAINER,
    SubmissionMode, label,
};
use crate::json::items;
use crate::problem::{Path, Problems};
use crate::schema::{Checker, parse_spec};

/// The submitter gets all of it in one argument, which Linux limits to 128 KiB.
const MAX_SUBMISSION_BYTES: usize = 64 << 10;
const MAX_ID: usize = 128;
/// One for each policy and each condition.
const MAX_RULES: usize = 12;

pub fn check_job(object: &Value) -> Problems {
    static SCHEMA: LazyLock<Checker> = LazyLock::new(Checker::of::<RayJobSpec>);
    let mut check = Validator { problems: SCHEMA.check(object), metadata: &object["metadata"] };
    check.name(MAX_OWNER_NAME);
    check.own_marks();
    crate::after::check(object, &mut check.problems);
    if let Some(spec) = parse_spec(&object["spec"], &mut check.problems) {
        check.job(&spec);
    }
    check.problems
}

/// Whether a submission id is safe in a URL's path and in a shell's command.
pub fn is_submission_id(id: &str) -> bool {
    id.len() <= MAX_ID
        && id.starts_with(|c: char| c.is_ascii_alphanumeric())
        && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
}

/// Whether a shell finds `;`, `&&`, `||` or a new line between commands, outside any quotes.
fn is_list(command: &str) -> bool {
    let mut characters = command.trim_end_matches(';').chars().peekable();
    let mut quote = None;
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None | Some('"'), '\\') => drop(characters.next()),
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, ';' | '\n') => return true,
            (None, '&' | '|') if characters.peek() == Some(&character) => return true,
            _ => {}
        }
    }
    false
}

fn field(name: &str) -> Path {
    Path::of(["spec", name])
}

impl Validator<'_> {
    fn job(&mut self, spec: &RayJobSpec) {
        self.one_of(field("submissionMode"), &spec.submission_mode, SubmissionMode::VARIANTS);
        self.one_of(field("managedBy"), &spec.managed_by, MANAGERS);
        self.at_least(field("backoffLimit"), spec.backoff_limit, 0);
        self.at_least(field("activeDeadlineSeconds"), spec.active_deadline_seconds, 1);
        self.at_least(field("preRunningDeadlineSeconds"), spec.pre_running_deadline_seconds, 1);
        if spec.backoff_limit > Some(0) && spec.mode() == SubmissionMode::InteractiveMode {
            self.problems.error(field("backoffLimit"), "must be 0 in InteractiveMode");
        } else if spec.backoff_limit > Some(0) && !spec.cluster_selector.is_empty() {
            self.problems.error(field("backoffLimit"), "must be 0 with clusterSelector");
        }
        self.submission(spec);
        self.submitter(spec);
        match spec.own_cluster() {
            Some(cluster) => self.own_cluster(spec, cluster),
            None => self.selector(spec),
        }
        self.deletion(spec);
    }

    fn submission(&mut self, spec: &RayJobSpec) {
        if spec.given_id().is_some_and(|id| !is_submission_id(id)) {
            let message = format!(
                "must be up to {MAX_ID} letters, digits, '-', '_', '.' and ':', and start with a \
                 letter or a digit"
            );
            self.problems.error(field("jobId"), message);
        }
        let amounts = [
            ("entrypointNumCpus", spec.entrypoint_num_cpus),
            ("entrypointNumGpus", spec.entrypoint_num_gpus),
        ];
        for (name, _) in amounts.iter().filter(|(_, amount)| amount.is_some_and(|it| it < 0.0)) {
            self.problems.error(field(name), "must be at least 0");
        }
        let texts = [&spec.entrypoint, &spec.runtime_env_yaml, &spec.entrypoint_resources];
        let is_too_large = |parts: Value| parts.to_string().len() > MAX_SUBMISSION_BYTES;
        // The text is measured before it is parsed, and again once its aliases are expanded.
        let runtime_env = match is_too_large(json!([texts, spec.metadata])) {
            true => None,
            false => Some(spec.runtime_env()),
        };
        match runtime_env {
            Some(Err(why)) => self.problems.error(field("runtimeEnvYAML"), why),
            Some(Ok(env)) if !is_too_large(json!([texts[0], env, texts[2], spec.metadata])) => {}
            _ => {
                let message = format!(
                    "entrypoint, runtimeEnvYAML, entrypointResources and metadata may have {} KiB \
                     together",
                    MAX_SUBMISSION_BYTES >> 10
                );
                self.problems.error(Path::of(["spec"]), message);
            }
        }
        if let Err(why) = spec.custom_resources() {
            self.problems.error(field("entrypointResources"), why);
        }

        let unused = match spec.mode() {
            SubmissionMode::InteractiveMode => "has no effect in InteractiveMode",
            _ if spec.has_own_submitter() => {
                "has no effect, since the submitter has its own command"
            }
            _ if spec.command().is_empty() => {
                return self.problems.error(field("entrypoint"), "is required");
            }
            SubmissionMode::K8sJobMode | SubmissionMode::SidecarMode if is_list(spec.command()) => {
                let message = "has several commands, and the submitter's shell would give Ray only \
                               the first: put them in `bash -c '…'`, or use HTTPMode";
                return self.problems.error(field("entrypoint"), message);
            }
            _ => return,
        };
        let texts = ["entrypoint", "runtimeEnvYAML", "entrypointResources"].into_iter().zip(texts);
        let given = (texts
            .map(|(name, text)| (name, text.as_ref().is_some_and(|it| !it.is_empty()))))
        .chain(amounts.map(|(name, amount)| (name, amount > Some(0.0))))
        .chain([("metadata", !spec.metadata.is_empty())]);
        for (name, _) in given.filter(|(_, is_given)| *is_given) {
            self.problems.warn(field(name), unused);
        }
    }

    fn submitter(&mut self, spec: &RayJobSpec) {
        let mode = spec.mode();
        let given = [
            spec.submitter_pod_template.as_ref().map(|_| "submitterPodTemplate"),
            spec.submitter_config.as_ref().map(|_| "submitterConfig"),
        ];
        for name in given.into_iter().flatten().filter(|_| mode != SubmissionMode::K8sJobMode) {
            match mode {
                SubmissionMode::SidecarMode => {
                    self.problems.error(field(name), "cannot be set in SidecarMode")
                }
                _ => self.problems.warn(field(name), format!("has no effect in {mode}")),
            }
        }
        let limit = spec.submitter_config.as_ref().and_then(|config| config.backoff_limit);
        self.at_least(field("submitterConfig").field("backoffLimit"), limit, 0);
        let Some(template) = &spec.submitter_pod_template else { return };
        self.template_marks(template, &field("submitterPodTemplate"));
        let (pod, at) = (&template["spec"], field("submitterPodTemplate").field("spec"));
        let container = &pod["containers"][0];
        if !container.is_object() {
            self.problems.error(at.field("containers"), "needs a container to submit from");
        } else if items(&container["command"]).is_empty() && !items(&container["args"]).is_empty() {
            let at = at.field("containers").index(0).field("args");
            self.problems.warn(at, "has no effect without a command");
        }
        if pod["restartPolicy"].as_str().is_some_and(|policy| policy != "Never") {
            let message = "has no effect; a submitter that fails is replaced, and never restarted";
            self.problems.warn(at.field("restartPolicy"), message);
        }
    }

    fn own_cluster(&mut self, spec: &RayJobSpec, cluster: &RayClusterSpec) {
        let at = field("rayClusterSpec");
        self.cluster(cluster, &at);
        if cluster.suspend == Some(true) {
            self.problems.error(at.field("suspend"), "cannot be set; use spec.suspend");
        }
        if spec.mode() != SubmissionMode::SidecarMode {
            return;
        }
        let pod = &cluster.head_group_spec.template["spec"];
        let at = at.field("headGroupSpec").field("template").field("spec");
        if pod["restartPolicy"].as_str().is_some_and(|policy| !["", "Never"].contains(&policy)) {
            self.problems.error(at.field("restartPolicy"), "must be Never in SidecarMode");
        }
        if items(&pod["containers"]).iter().any(|it| it["name"] == SUBMITTER_CONTAINER) {
            let message = format!("cannot have one named {SUBMITTER_CONTAINER} in SidecarMode");
            self.problems.error(at.field("containers"), message);
        }
    }

    fn selector(&mut self, spec: &RayJobSpec) {
        let at = field("clusterSelector");
        if spec.cluster_selector.is_empty() {
            let message = "is required, unless clusterSelector names a cluster";
            return self.problems.error(field("rayClusterSpec"), message);
        }
        match spec.selected_cluster().filter(|name| !name.is_empty()) {
            None => self.problems.error(at.field(label::CLUSTER), "is required"),
            name => self.object_name(at.field(label::CLUSTER), name),
        }
        for key in spec.cluster_selector.keys().filter(|key| *key != label::CLUSTER) {
            self.problems.warn(at.field(key), "has no effect");
        }
        if spec.mode() == SubmissionMode::SidecarMode {
            self.problems.error(at, "cannot be set in SidecarMode");
        }
        let unused = [
            spec.ray_cluster_spec.as_ref().map(|_| "rayClusterSpec"),
            spec.shutdown_after_job_finishes.filter(|it| *it).map(|_| "shutdownAfterJobFinishes"),
            spec.deletion_strategy.as_ref().map(|_| "deletionStrategy"),
        ];
        for name in unused.into_iter().flatten() {
            self.problems.warn(field(name), "has no effect with clusterSelector");
        }
    }

    fn deletion(&mut self, spec: &RayJobSpec) {
        let shuts_down = spec.shutdown_after_job_finishes == Some(true);
        self.at_least(field("ttlSecondsAfterFinished"), spec.ttl_seconds_after_finished, 0);
        if spec.ttl_seconds_after_finished > Some(0) && !shuts_down {
            self.problems.error(field("ttlSecondsAfterFinished"), "needs shutdownAfterJobFinishes");
        }
        let Some(strategy) = &spec.deletion_strategy else { return };
        let DeletionStrategy { on_success, on_failure, deletion_rules: rules } = strategy;
        let at = field("deletionStrategy");
        match (on_success, on_failure, rules.is_empty()) {
            (Some(on_success), Some(on_failure), true) => {
                for (name, given) in [("onSuccess", on_success), ("onFailure", on_failure)] {
                    let at = at.field(name).field("policy");
                    let policy = self.policy(spec, at.clone(), &given.policy);
                    if policy == Some(Deletion::DeleteNone) && shuts_down {
                        self.problems
                            .error(at, "cannot be DeleteNone with shutdownAfterJobFinishes");
                    }
                }
            }
            (None, None, false) if shuts_down => {
                let message = "cannot be set with shutdownAfterJobFinishes";
                self.problems.error(at.field("deletionRules"), message);
            }
            (None, None, false) => self.rules(spec, rules, &at.field("deletionRules")),
            _ => {
                self.problems.error(at, "needs both onSuccess and onFailure, or only deletionRules")
            }
        }
    }

    fn rules(&mut self, spec: &RayJobSpec, rules: &[DeletionRule], at: &Path) {
        if rules.len() > MAX_RULES {
            return self.problems.error(at.clone(), format!("has over {MAX_RULES} rules"));
        }
        let mut delays = BTreeMap::new();
        for (index, DeletionRule { policy, condition }) in rules.iter().enumerate() {
            let policy = self.policy(spec, at.index(index).field("policy"), policy);
            let at = at.index(index).field("condition");
            let (of_ray, of_deployment) = (&condition.job_status, &condition.job_deployment_status);
            self.one_of(at.field("jobStatus"), of_ray, &["SUCCEEDED", "FAILED"]);
            self.one_of(at.field("jobDeploymentStatus"), of_deployment, &["Failed"]);
            self.at_least(at.field("ttlSeconds"), condition.ttl_seconds, 0);
            let end = of_ray.as_ref().xor(of_deployment.as_ref()).filter(|end| !end.is_empty());
            let delay = condition.ttl_seconds.unwrap_or(0);
            if end.is_none() {
                self.problems.error(at, "needs either jobStatus or jobDeploymentStatus");
            } else if policy.is_some()
                && delays.insert((end, policy), (delay, at.clone())).is_some()
            {
                self.problems.error(at, "repeats that of another rule with the same policy");
            }
        }
        let deleting =
            delays.iter().filter(|((_, policy), _)| *policy > Some(Deletion::DeleteNone));
        for (((end, weaker), (before, _)), ((next_end, _), (after, at))) in
            deleting.clone().zip(deleting.skip(1))
        {
            if let Some(weaker) = weaker.filter(|_| end == next_end && after < before) {
                let message = format!("must be at least {before}, which is that of {weaker}");
                self.problems.error(at.field("ttlSeconds"), message);
            }
        }
    }

    fn policy(&mut self, spec: &RayJobSpec, at: Path, name: &str) -> Option<Deletion> {
        let policy = name.parse().ok();
        let autoscales = spec.own_cluster().is_some_and(RayClusterSpec::autoscales);
        match policy {
            None if name.is_empty() => self.problems.error(at, "is required"),
            None => self.one_of(at, &Some(name.to_owned()), Deletion::VARIANTS),
            Some(Deletion::DeleteWorkers | Deletion::DeleteCluster)
                if !spec.cluster_selector.is_empty() =>
            {
                self.problems.error(at, format!("cannot be {name} with clusterSelector"));
            }
            Some(Deletion::DeleteWorkers) if autoscales => {
                self.problems.error(at, "cannot be DeleteWorkers with enableInTreeAutoscaling");
            }
            Some(_) => {}
        }
        policy
    }
}
