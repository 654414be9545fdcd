//! One job in a simulated API server, which applies plans with the real one's preconditions.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_frameworks::{Checked, ExtraKind, Job, Options, Ownership};
use slipway_reconcile::{Meta, Owner, View};
use slipway_resources::kinds::{Framework, Group, JobKind, annotation};
use slipway_resources::lifecycle::{Attempt, Phase};
use slipway_resources::status::{CodeState, JobRecord, JobStatus};

use super::kubelet::Kubelets;
use super::nodes::Nodes;
use crate::memory::{CodeFailure, KillCheck, LeaseRead, Memory, ObjectId};
use crate::observe::{ContainerKind, ContainerView, ExtraView, JobView, PodView, ServiceView};
use crate::plan::{Action, Children, Edit, Observed, Plan, Target, plan};
use crate::settings::Rules;

const UID: &str = "0a1b2c3d-job";

pub struct World {
    pub kind: &'static JobKind,
    manifest: Value,
    checked: Checked,
    pub view: JobView,
    pub pods: BTreeMap<String, PodView>,
    /// Everything but the pods.
    pub others: Children,
    pub memory: Memory,
    pub rules: Rules,
    pub now: Timestamp,
    pub stored: bool,
    /// When any pod last printed, or why no log can be read.
    pub last_output: Result<Timestamp, String>,
    /// Whether the code snapshot can be read, and how often that was tried.
    pub has_code: bool,
    pub code_reads: u32,
    /// The UIDs of the pods that the plan was the first to delete.
    pub stopped: Vec<String>,
    pub is_deleted: bool,
    /// Every attempt that a written status added.
    pub attempts: Vec<Attempt>,
    /// Every pod made, with its attempt.
    pub created: Vec<(String, u32)>,
    /// The nodes that the latest pod of each name was made to keep off.
    pub excluded: BTreeMap<String, Vec<String>>,
    pub kubelets: Kubelets,
    pub nodes: Nodes,
    serial: u64,
}

/// A job of the kind with a few replicas, all under one restart policy.
pub fn manifest(kind: &JobKind, restart: &str) -> Value {
    let restart = if kind.group == Group::MpiOperator {
        restart.replace("ExitCode", "Never")
    } else {
        restart.to_owned()
    };
    let (container, roles): (_, &[(&str, u32)]) = match kind.framework {
        Framework::PyTorch => ("pytorch", &[("Master", 1), ("Worker", 2)]),
        Framework::TensorFlow => ("tensorflow", &[("PS", 1), ("Worker", 2)]),
        Framework::Mpi => ("mpi", &[("Launcher", 1), ("Worker", 2)]),
        Framework::XgBoost if kind.group == Group::KubeDl => {
            ("xgboostjob", &[("Master", 1), ("Worker", 2)])
        }
        Framework::XgBoost => ("xgboost", &[("Master", 1), ("Worker", 2)]),
        Framework::Jax => ("jax", &[("Worker", 3)]),
        Framework::Paddle => ("paddle", &[("Worker", 3)]),
        Framework::Xdl => ("xdl", &[("Scheduler", 1), ("Worker", 2)]),
        Framework::Mars => ("mars", &[("Scheduler", 1), ("Worker", 2)]),
        Framework::ElasticDl => ("elasticdl", &[("Master", 1)]),
        Framework::FromRuntime => ("node", &[]),
    };
    let template = json!({"spec": {"containers": [{"name": container, "image": "image"}]}});
    let mut manifest = json!({
        "apiVersion": kind.api_version(),
        "kind": kind.kind(),
        "metadata": {"name": "j", "namespace": "team", "uid": UID},
    });
    for (role, replicas) in roles {
        manifest["spec"][kind.replica_field()][role] =
            json!({"replicas": replicas, "restartPolicy": restart, "template": template});
    }
    if kind.group == Group::Trainer {
        manifest["spec"] = json!({"runtimeRef": {"name": "r"}, "trainer": {"numNodes": 2}});
        attach_runtime(&mut manifest, 6);
    }
    manifest
}

/// Gives a TrainJob a runtime whose ranks start after a download.
pub fn attach_runtime(job: &mut Value, retries: u32) {
    let step = |name: &str, step: &str| {
        let pod = json!({"spec": {"containers": [{"name": name, "image": "image"}]}});
        let metadata = json!({"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": step}});
        let spec = json!({"backoffLimit": retries, "template": pod});
        json!({"name": name, "template": {"metadata": metadata, "spec": spec}})
    };
    let mut jobs = [step("model-initializer", "model-initializer"), step("node", "trainer")];
    jobs[1]["dependsOn"] = json!([{"name": "model-initializer", "status": "Complete"}]);
    let runtime =
        json!({"mlPolicy": {"torch": {}}, "template": {"spec": {"replicatedJobs": jobs}}});
    slipway_frameworks::trainer::attach_runtime(job, &runtime.to_string());
}

/// Where the kind keeps its run policy.
pub fn run_policy<'a>(kind: &JobKind, manifest: &'a mut Value) -> &'a mut Value {
    match kind.group {
        Group::Kubeflow | Group::MpiOperator => &mut manifest["spec"]["runPolicy"],
        Group::KubeDl | Group::Trainer => &mut manifest["spec"],
    }
}

impl World {
    pub fn new(kind: &'static JobKind, manifest: Value) -> Self {
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let (_, mut view) =
            JobView::read(serde_json::from_value(manifest.clone()).unwrap()).unwrap();
        view.created = now;
        Self {
            kind,
            checked: slipway_frameworks::check(kind, &manifest),
            manifest,
            view,
            pods: BTreeMap::new(),
            others: Children::default(),
            memory: Memory::default(),
            rules: Rules {
                disruption_window: SignedDuration::from_mins(2),
                history_wait: SignedDuration::from_mins(15),
                failure_rules: Default::default(),
                max_hardware_restarts: 3,
                avoid_node_wait: SignedDuration::from_mins(10),
                options: Options::default(),
            },
            now,
            stored: true,
            is_deleted: false,
            has_code: true,
            code_reads: 0,
            stopped: Vec::new(),
            last_output: Ok(Timestamp::UNIX_EPOCH),
            attempts: Vec::new(),
            created: Vec::new(),
            excluded: BTreeMap::new(),
            kubelets: Kubelets::default(),
            nodes: Nodes::default(),
            serial: 0,
        }
    }

    pub fn with_replica_scope(mut self) -> Self {
        self.edit(|job| {
            job["metadata"]["annotations"][annotation::RESTART_SCOPE] = json!("replica")
        });
        self
    }

    pub fn job(&self) -> &Job {
        self.checked.job.as_ref().unwrap_or_else(|| panic!("{}", self.checked.problems.refusal()))
    }

    pub fn record(&self) -> &JobRecord {
        self.view.record().expect("a pass has written status")
    }

    pub fn phase(&self) -> Phase {
        self.view.record().map(|record| record.phase).unwrap_or_default()
    }

    /// Whether the pod is its replica's present one, and no deposed leader's late copy.
    pub fn is_counted(&self, name: &str) -> bool {
        let (job, pod) = (self.job(), &self.pods[name]);
        let role = job.roles.iter().find(|role| role.lower_name == pod.role).unwrap();
        let record = self.view.record().and_then(|record| record.roles.get(&role.name));
        record.is_none_or(|it| {
            !it.is_finished(pod.index) && pod.attempt > Some(it.past_attempts.get(pod.index))
        })
    }

    pub fn pass_time(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    pub fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        change(&mut self.manifest);
        self.checked =
            slipway_frameworks::check_with(self.kind, &self.manifest, &self.rules.options);
        self.view.meta.version += 1;
    }

    pub fn write_status(&mut self, status: JobStatus) {
        let previous = self.view.clone();
        self.view.status = Arc::new(status);
        self.view.remembered = None;
        self.view.inherit(&previous);
        self.view.meta.version += 1;
    }

    pub fn plan_from(&self, view: &JobView, pods: &BTreeMap<String, PodView>) -> Plan {
        let pods = pods.values().cloned().map(Arc::new).collect();
        plan(&Observed {
            kind: self.kind,
            view,
            manifest: &self.manifest,
            checked: &self.checked,
            children: &Children {
                pods,
                outages: self.nodes.outages(self.now),
                ..self.others.clone()
            },
            memory: &self.memory,
            stored: self.stored,
            rules: &self.rules,
            now: self.now,
        })
    }

    /// Plans and applies until the plan is empty. Returns the plan's requeue time.
    pub fn settle(&mut self) -> Option<Timestamp> {
        for _ in 0..12 {
            let plan = self.plan_from(&self.view, &self.pods);
            if self.is_deleted || (plan.status == *self.view.status && plan.actions.is_empty()) {
                return plan.requeue;
            }
            self.reconcile();
        }
        panic!("the plan does not settle: {:#?}", self.plan_from(&self.view, &self.pods));
    }

    /// Passes time as the job's own timers ask, for so many seconds.
    pub fn follow_timers(&mut self, seconds: i64) {
        let end = self.now + SignedDuration::from_secs(seconds);
        while let Some(requeue) = self.settle().filter(|requeue| *requeue <= end) {
            self.now = requeue;
        }
        self.now = end;
        self.settle();
    }

    pub fn act(&mut self, action: Action) {
        match action {
            Action::CreatePod { slot, launch, retries, gated } => {
                let json = self.job().pod(slot.replica(self.job()), &launch, &self.rules.options);
                let name = self.job().pod_name(slot.replica(self.job()));
                self.excluded.insert(name, launch.exclude_nodes);
                self.create_pod(json, retries, gated);
            }
            Action::DryRunPod(slot) => {
                let id = ObjectId::pod(self.job().pod_name(slot.replica(self.job())));
                self.memory.refusals.remove(&id);
                self.memory.confirmed.insert(id);
            }
            Action::CreateService(slot) => {
                let name = self.job().service_name(slot.replica(self.job()));
                let meta = self.child(name);
                self.others.services.push(Arc::new(ServiceView { meta, ..ServiceView::default() }));
            }
            Action::CreateExtra(extra) if extra.ownership != Ownership::Owned => {
                self.memory.confirmed.insert(ObjectId::extra(&extra));
            }
            Action::CreateExtra(extra) | Action::UpdateExtra(extra) => {
                let (meta, digest) =
                    (self.child(extra.name().into()), extra.digest().map(Into::into));
                self.others
                    .extras
                    .retain(|(kind, held)| (*kind, &held.meta.name) != (extra.kind, &meta.name));
                self.others.extras.push((
                    extra.kind,
                    Arc::new(ExtraView { meta, created: self.now, digest, phase: None }),
                ));
            }
            Action::CreateRun(run) => {
                let (_, mut view) = JobView::read(serde_json::from_value(run).unwrap()).unwrap();
                view.meta = self.child(view.meta.name);
                self.others.runs.push((Arc::new(view), true));
            }
            Action::Edit(meta, edit) => self.edit_pod(&meta, edit),
            Action::ReadWarning(pod) => {
                let pod_warning = crate::memory::PodWarning {
                    pod_uid: pod.uid,
                    asked_at: self.now,
                    warning: None,
                };
                self.memory.pod_warning = Some(pod_warning);
            }
            Action::ReadLastOutput(_) => self.memory.record_output(crate::memory::OutputCheck {
                asked_at: self.now,
                last_output: self.last_output.clone().unwrap_or_default(),
                unreadable: self.last_output.clone().err(),
                ..Default::default()
            }),
            Action::Listen { recent, .. } => {
                let logged = self.last_output.clone().ok().filter(|at| self.now < *at + recent);
                self.memory.heard_at = logged.or(self.memory.heard_at);
                self.memory.listening_since = logged.is_none().then_some(self.now);
            }
            Action::SendCode => {
                self.code_reads += 1;
                let missing = CodeFailure { at: self.now, why: "no".into(), is_transient: false };
                self.memory.code = Some(self.has_code.then_some(CodeState::Stored).ok_or(missing));
            }
            Action::ReadKills { up_to, containers } => {
                for (pod, _) in containers {
                    let kill = self.kubelets.kills.get(&pod.uid).cloned();
                    self.memory.kills.insert(pod.name, KillCheck { pod_uid: pod.uid, up_to, kill });
                }
            }
            Action::ReadHeartbeats { since, nodes } => {
                let read = |node: String| {
                    let heartbeat = Some(self.nodes.heartbeat(&node, self.now));
                    (node, LeaseRead { at: self.now, heartbeat })
                };
                self.memory.leases.record(since, nodes.into_iter().map(read).collect());
            }
            Action::Relabel(pod, labels) => {
                let (keys, pod) = (self.kind.labels(), self.pod(&pod.name));
                pod.role = labels[keys.replica_type].as_str().unwrap().to_owned();
                pod.index = labels[keys.replica_index].as_str().unwrap().parse().unwrap();
                pod.has_job_label = true;
            }
            Action::Delete(target, meta) => self.delete(target, &meta),
        }
    }

    fn child(&mut self, name: String) -> Meta {
        self.serial += 1;
        let owner = Some(Owner { uid: UID.into(), ..Owner::default() });
        Meta { name, uid: self.serial.to_string(), owner, ..Meta::default() }
    }

    fn create_pod(&mut self, json: Value, retries: u32, gated: bool) {
        let (_, mut pod) = PodView::read(serde_json::from_value(json).unwrap()).unwrap();
        if self.pods.contains_key(&pod.meta.name) {
            return;
        }
        pod.meta = self.child(pod.meta.name);
        pod.containers
            .retain(|container: &ContainerView| container.kind == ContainerKind::Ordinary);
        (pod.has_finalizer, pod.gated, pod.retries_at_start, pod.created) =
            (true, gated, retries, self.now);
        pod.termination_grace = SignedDuration::from_secs(30);
        self.created.push((pod.meta.name.clone(), pod.attempt.unwrap()));
        self.pods.insert(pod.meta.name.clone(), pod);
    }

    fn edit_pod(&mut self, meta: &Meta, edit: Edit) {
        let Some(pod) = self.pods.get_mut(&meta.name).filter(|pod| pod.meta.uid == meta.uid) else {
            return;
        };
        match edit {
            Edit::AddFinalizer | Edit::RemoveFinalizer => {
                pod.has_finalizer = edit == Edit::AddFinalizer
            }
            Edit::Ungate => pod.gated = false,
            Edit::Halt => pod.halted = true,
        }
        self.collect_garbage();
    }

    fn delete(&mut self, target: Target, meta: &Meta) {
        let is_there = self.pods.get(&meta.name).is_some_and(|pod| pod.meta.uid == meta.uid);
        if target == Target::Pod && is_there && !self.pods[&meta.name].meta.deleting {
            self.stopped.push(meta.uid.clone());
        }
        match target {
            Target::Pod if is_there => self.delete_pod(&meta.name, 30),
            Target::PodByForce if is_there => self.delete_pod(&meta.name, 0),
            Target::Pod | Target::PodByForce => {}
            Target::Service => self.others.services.retain(|held| held.meta.uid != meta.uid),
            Target::Extra(kind) => {
                self.memory.extra_pod_restarts += u32::from(kind == ExtraKind::POD);
                self.others.extras.retain(|(_, held)| held.meta.uid != meta.uid);
            }
            Target::Runner(_) => self.others.runner = None,
            Target::Job if meta.uid == UID => self.is_deleted = true,
            Target::Job => self.others.runs.retain(|(run, _)| run.meta.uid != meta.uid),
        }
    }

    pub fn collect_garbage(&mut self) {
        self.pods
            .retain(|_, pod| pod.has_finalizer || pod.deletion.is_none_or(|d| !d.grace.is_zero()));
    }
}
