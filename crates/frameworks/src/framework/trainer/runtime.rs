//! Checks a TrainingRuntime or a ClusterTrainingRuntime, and finds the parts of one.

use std::collections::HashSet;
use std::sync::LazyLock;

use serde_json::Value;
use slipway_resources::problem::{Problems, suggestion};
use slipway_resources::schema::Checker;
use slipway_resources::training::trainer::TrainingRuntimeSpec;

use super::{INITIALIZERS, LAUNCHER, NODE, STEP_LABEL, TRAINER_STEP, claims, container};
use crate::read::{Field, MAX_CONTAINERS, MAX_ROLES, is_host_name};

/// Each job's status holds a copy.
const MAX_BYTES: usize = 64 * 1024;
const DEFAULT_BACKOFF_LIMIT: u32 = 6;
const POLICIES: [&str; 4] = ["torch", "mpi", "jax", "xgboost"];

pub fn check_runtime(object: &Value) -> Problems {
    static SCHEMA: LazyLock<Checker> = LazyLock::new(Checker::of::<TrainingRuntimeSpec>);
    let mut problems = Problems::default();
    let runtime = Field::root(object).get("spec");
    let set = runtime.get("template").get("spec");
    let bytes = runtime.value.to_string().len();
    if bytes > MAX_BYTES {
        runtime.refuse(&mut problems, format!("is {bytes} bytes as JSON; the limit is 64 KiB"));
    } else if jobs(&runtime).count() > MAX_ROLES {
        set.get("replicatedJobs").refuse(&mut problems, format!("has more than {MAX_ROLES} jobs"));
    } else {
        refuse_unsupported(&runtime, &mut problems);
        problems.merge(SCHEMA.check(object));
    }
    if !problems.has_errors() {
        let mut earlier = Vec::new();
        for job in jobs(&runtime) {
            check_job(&job, &earlier, &mut problems);
            earlier.push(name(&job));
        }
        check_rules(&set, &earlier, &mut problems);
        check_steps(&runtime, &mut problems);
        check_policy(&runtime, &mut problems);
        claims::check(&runtime, &mut problems);
    }
    problems
}

pub(super) fn jobs<'a>(runtime: &Field<'a>) -> std::vec::IntoIter<Field<'a>> {
    Vec::from_iter(runtime.get("template").get("spec").get("replicatedJobs").items()).into_iter()
}

pub(super) fn name<'a>(job: &Field<'a>) -> &'a str {
    job.get("name").text().unwrap_or_default()
}

pub(super) fn step<'a>(job: &Field<'a>) -> Option<&'a str> {
    job.value["template"]["metadata"]["labels"][STEP_LABEL].as_str()
}

pub(super) fn pod_spec<'a>(job: &Field<'a>) -> Field<'a> {
    job.get("template").get("spec").get("template").get("spec")
}

/// The job that runs the program.
pub(super) fn trainer_job<'a>(runtime: &Field<'a>) -> Option<Field<'a>> {
    let is_mpi = runtime.get("mlPolicy").get("mpi").is_set();
    jobs(runtime)
        .find(|job| if is_mpi { name(job) == LAUNCHER } else { step(job) == Some(TRAINER_STEP) })
}

/// A restart of a JobSet gives its Jobs all of their retries again.
pub(super) fn retries(set: &Field, trainer: &Field) -> u32 {
    let restarts = set.get("failurePolicy").get("maxRestarts").count(&mut Problems::default());
    let attempts = backoff_limit(trainer).saturating_add(1);
    attempts.saturating_mul(restarts.unwrap_or(0).saturating_add(1)) - 1
}

fn backoff_limit(job: &Field) -> u32 {
    let limit = job.get("template").get("spec").get("backoffLimit");
    limit.count(&mut Problems::default()).unwrap_or(DEFAULT_BACKOFF_LIMIT)
}

fn refuse_unsupported(runtime: &Field, problems: &mut Problems) {
    let mut refuse = |field: Field, advice: &str| {
        if field.is_set() && field.value.as_array().is_none_or(|items| !items.is_empty()) {
            field.refuse(problems, format!("is not supported{advice}"));
        }
    };
    let (policy, template) = (runtime.get("mlPolicy"), runtime.get("template"));
    let set = template.get("spec");
    let disruptions = ": a disruption uses no retry anyway, and any other failure uses one";
    refuse(policy.get("flux"), "");
    refuse(policy.get("torch").get("elasticPolicy"), ": use a PyTorchJob");
    refuse(set.get("coordinator"), "");
    refuse(set.get("managedBy"), ": set it on the TrainJob");
    refuse(set.get("ttlSecondsAfterFinished"), ": there is no JobSet to delete");
    refuse(set.get("failurePolicy").get("rules"), disruptions);
    let mut templates = vec![template];
    for job in jobs(runtime) {
        let spec = job.get("template").get("spec");
        refuse(spec.get("podFailurePolicy"), disruptions);
        refuse(spec.get("activeDeadlineSeconds"), ": set it on the TrainJob");
        for field in [
            "backoffLimitPerIndex",
            "managedBy",
            "manualSelector",
            "maxFailedIndexes",
            "selector",
            "successPolicy",
            "suspend",
            "ttlSecondsAfterFinished",
        ] {
            refuse(spec.get(field), "");
        }
        templates.push(job.get("template"));
    }
    for template in templates {
        let annotations = template.get("metadata").get("annotations");
        refuse(
            annotations.get("alpha.jobset.sigs.k8s.io/exclusive-topology"),
            ": use pod affinity",
        );
    }
}

fn check_job(job: &Field, earlier: &[&str], problems: &mut Problems) {
    if !is_host_name(name(job)) {
        let rule = "start with a letter, hold only a-z, 0-9 and '-', and not end with '-'";
        job.get("name").refuse(problems, format!("becomes part of a host name, so it must {rule}"));
    } else if name(job) == "tensorboard" {
        job.get("name").refuse(problems, "is reserved: choose another name");
    } else if earlier.contains(&name(job)) {
        job.get("name").refuse(problems, format!("{:?} is used twice", name(job)));
    }
    if job.get("replicas").count(problems).is_some_and(|replicas| replicas != 1) {
        job.get("replicas").refuse(problems, "must be 1: use parallelism for more pods");
    }
    for dependency in job.get("dependsOn").items() {
        dependency.get("status").choice(&[("Ready", ()), ("Complete", ())], problems);
        if !earlier.contains(&name(&dependency)) {
            dependency.get("name").refuse(problems, "must name a job that is listed earlier");
        }
    }
    let spec = job.get("template").get("spec");
    spec.get("parallelism").positive(problems);
    let pods = spec.get("parallelism").count(&mut Problems::default()).unwrap_or(1);
    if spec.get("completions").count(problems).is_some_and(|completions| completions != pods) {
        spec.get("completions").refuse(problems, "must be the same as parallelism");
    }
    spec.get("backoffLimit").count(problems);
    spec.get("completionMode").choice(&[("Indexed", ())], problems);
    spec.get("podReplacementPolicy").choice(&[("Failed", ())], problems);
    let pod = pod_spec(job);
    pod.get("restartPolicy").choice(&[("Never", ()), ("OnFailure", ())], problems);
    let containers = pod.get("containers");
    if !(1..=MAX_CONTAINERS).contains(&containers.items().count()) {
        containers.refuse(problems, format!("needs from 1 to {MAX_CONTAINERS} containers"));
    }
    let mut seen = HashSet::new();
    for container in containers.items().filter(|it| !seen.insert(name(it))) {
        container.get("name").refuse(problems, format!("{:?} is used twice", name(&container)));
    }
}

fn check_rules(set: &Field, jobs: &[&str], problems: &mut Problems) {
    let success = set.get("successPolicy");
    success.get("operator").choice(&[("All", ()), ("Any", ())], problems);
    for target in success.get("targetReplicatedJobs").items() {
        let name = target.text().unwrap_or_default();
        if !jobs.contains(&name) {
            let hint = suggestion(name, jobs.iter().copied());
            target.refuse(problems, format!("there is no job {name:?}{hint}"));
        }
    }
    let failure = set.get("failurePolicy");
    failure.get("maxRestarts").count(problems);
    failure.get("restartStrategy").choice(&[("Recreate", ()), ("BlockingRecreate", ())], problems);
    let order = set.get("startupPolicy").get("startupPolicyOrder");
    order.choice(&[("AnyOrder", ()), ("InOrder", ())], problems);
    let network = set.get("network");
    for field in ["enableDNSHostnames", "publishNotReadyAddresses"].map(|it| network.get(it)) {
        if field.flag() == Some(false) {
            field.refuse(problems, "cannot be false: every pod has a host name from its start");
        }
    }
    if network.get("subdomain").text().is_some_and(|name| !is_host_name(name)) {
        network.get("subdomain").refuse(problems, "is not a valid name for a Service");
    }
    if set.get("suspend").flag() == Some(true) {
        set.get("suspend").warn(problems, "has no effect: set suspend on the TrainJob");
    }
}

/// Each step is one job, which has the container that a TrainJob changes.
fn check_steps(runtime: &Field, problems: &mut Problems) {
    let is_mpi = runtime.get("mlPolicy").get("mpi").is_set();
    let mut seen = HashSet::new();
    for job in jobs(runtime) {
        let wanted = match step(&job) {
            _ if is_mpi && [LAUNCHER, NODE].contains(&name(&job)) => NODE,
            Some(step) if !seen.insert(step) => {
                job.refuse(problems, format!("is a second job of the step {step}"));
                continue;
            }
            Some(TRAINER_STEP) => NODE,
            Some(step) if INITIALIZERS.iter().any(|(_, known)| *known == step) => step,
            _ => continue,
        };
        let containers = pod_spec(&job).get("containers");
        if !containers.items().any(|it| name(&it) == wanted) {
            containers.refuse(problems, format!("needs a container named {wanted:?}"));
        }
    }
    let Some(trainer) = trainer_job(runtime) else {
        let wanted = match is_mpi {
            true => format!("a job named {LAUNCHER:?}"),
            false => format!("a job whose template has the label {STEP_LABEL}: {TRAINER_STEP}"),
        };
        let jobs = runtime.get("template").get("spec").get("replicatedJobs");
        return jobs.refuse(problems, format!("needs {wanted}"));
    };
    for job in jobs(runtime).filter(|job| backoff_limit(job) != backoff_limit(&trainer)) {
        let message = format!("has no effect: all jobs share the retries of {}", name(&trainer));
        job.get("template").get("spec").get("backoffLimit").warn_if_set(problems, &message);
    }
}

fn check_policy(runtime: &Field, problems: &mut Problems) {
    let policy = runtime.get("mlPolicy");
    if POLICIES.iter().filter(|name| policy.get(name).is_set()).count() > 1 {
        policy.refuse(problems, format!("may have only one of {}", POLICIES.join(", ")));
    }
    let gangs = runtime.get("podGroupPolicy");
    if gangs.entries().count() > 1 {
        gangs.refuse(problems, "may have only one of coscheduling, volcano");
    }
    let mpi = policy.get("mpi");
    mpi.get("mpiImplementation").choice(&[("OpenMPI", ())], problems);
    mpi.get("sshAuthMountPath").absolute_path(problems);
    policy.get("numNodes").positive(problems);
    mpi.get("numProcPerNode").positive(problems);
    check_processes(&policy.get("torch").get("numProcPerNode"), problems);
    for target in policy.get("torch").get("envInjection").get("targets").items() {
        let Some(job) = jobs(runtime).find(|job| target.get("jobName").text() == Some(name(job)))
        else {
            target.get("jobName").refuse(problems, "names no job of this runtime");
            continue;
        };
        for wanted in target.get("containerNames").items() {
            if container(pod_spec(&job).value, wanted.text().unwrap_or_default()).is_none() {
                wanted.refuse(problems, format!("names no container of the job {}", name(&job)));
            }
        }
    }
}

/// A number, or one of the words that Trainer 2.0 and 2.1 took.
pub(super) fn check_processes(field: &Field, problems: &mut Problems) {
    field.positive(problems);
    field.choice(&[("auto", ()), ("cpu", ()), ("gpu", ())], problems);
}
