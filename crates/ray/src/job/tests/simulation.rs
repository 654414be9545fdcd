//! One job in a simulated namespace, with the real plan of its cluster, a kubelet and a Ray.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_messages::internal::Verdict;
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_resources::ray::{RayJobRecord, RayJobState, RayJobStatus, label};

use crate::job::{self, Children, Observed, Rules};
use crate::json::items;
use crate::memory::Crashes;
use crate::observe::{
    Answer, ClusterView, JobPoll, JobView, NodeLiveness, PodView, RayJobDetails, SubmitterView,
    current_head, is_to_be_submitted, may_be_submitted,
};
use crate::plan::{Action, JobAction};
use crate::testing::{World, cluster_spec, name, view};

pub const JOB: &str = "a";
pub const SHARED: &str = "shared";

/// One run of the entrypoint.
#[derive(Clone, Debug)]
pub struct Execution {
    pub id: String,
    pub cluster: String,
    session: String,
    since: Timestamp,
    /// `None` once its head has forgotten it.
    pub state: Option<RayJobState>,
    pub has_finished: bool,
    ended_at: Option<Timestamp>,
}

pub struct Simulation {
    pub world: World,
    pub executions: Vec<Execution>,
    pub nodes: NodeLiveness,
    pub is_dashboard_up: bool,
    pub is_stored: bool,
    pub up_since: Timestamp,
    /// Submitters start, and do nothing.
    pub submitters_hang: bool,
    pub obeys_stop: bool,
    /// The attempts as history was given them.
    pub history: Vec<Attempt>,
    /// What a restart of the reconciler loses.
    pub poll: Option<Arc<JobPoll>>,
    pub crashes: Crashes,
    /// The UIDs of the pods whose submitters have had their one try.
    have_submitted: HashSet<String>,
}

/// A job with a cluster of its own. `spec` is merged into its spec.
pub fn manifest(spec: Value) -> Value {
    let mut job = json!({
        "kind": "RayJob",
        "metadata": {"name": JOB, "namespace": "ns", "generation": 1},
        "spec": {"entrypoint": "python a.py", "rayClusterSpec": cluster_spec()},
    });
    json_patch::merge(&mut job["spec"], &spec);
    job
}

/// The part of a spec that puts the job on the cluster [`SHARED`].
pub fn on_shared(mode: &str) -> Value {
    json!({"submissionMode": mode, "rayClusterSpec": null, "clusterSelector": {label::CLUSTER: SHARED}})
}

impl Simulation {
    pub fn new(manifest: Value) -> Self {
        let is_shared = manifest["spec"]["clusterSelector"].is_object();
        let mut world = World::unsettled(manifest);
        if is_shared {
            let metadata = json!({"name": SHARED, "namespace": "ns", "generation": 1});
            let cluster =
                json!({"kind": "RayCluster", "metadata": metadata, "spec": cluster_spec()});
            world.create(cluster, Value::Null);
        }
        Self {
            world,
            executions: Vec::new(),
            nodes: NodeLiveness::Alive,
            is_dashboard_up: true,
            is_stored: true,
            up_since: Timestamp::UNIX_EPOCH,
            submitters_hang: false,
            obeys_stop: true,
            history: Vec::new(),
            poll: None,
            crashes: Crashes::default(),
            have_submitted: HashSet::new(),
        }
    }

    /// A job that has gone as far as it goes by itself.
    pub fn started(spec: Value) -> Self {
        let mut simulation = Self::new(manifest(spec));
        simulation.settle();
        simulation
    }

    /// The cluster [`SHARED`] does not wait.
    pub fn cover_with_queue(&mut self) {
        let shared = self.world.all("RayCluster").into_iter().filter(|it| name(it) == SHARED);
        let uids = Vec::from_iter(shared.map(|cluster| cluster["metadata"]["uid"].clone()));
        self.world.cover_with_queue(&uids);
    }

    /// Admission's decision on the job's latest request or grant.
    pub fn decide(&mut self, verdict: Verdict) {
        self.world.decide(JOB, verdict);
    }

    pub fn exists(&self) -> bool {
        !self.world.all("RayJob").is_empty()
    }

    pub fn job(&self) -> Arc<JobView> {
        view(self.world.get(JOB))
    }

    pub fn status(&self) -> RayJobStatus {
        self.job().status.clone()
    }

    pub fn record(&self) -> RayJobRecord {
        self.status().slipway.unwrap_or_default()
    }

    pub fn events(&self) -> String {
        Vec::from_iter(self.record().transitions.iter().map(|it| it.event.as_str())).join(" ")
    }

    pub fn attempts(&self) -> Vec<(Outcome, &str)> {
        self.history.iter().map(|attempt| (attempt.outcome, &*attempt.reason)).collect()
    }

    /// The pods of a role: `head`, `worker` or `submitter`.
    pub fn pods(&self, role: &str) -> Vec<String> {
        let has_role = |pod: &&Value| {
            pod["metadata"]["labels"][label::NODE_TYPE].as_str().unwrap_or("submitter") == role
        };
        self.world.all("Pod").into_iter().filter(has_role).map(|pod| name(pod).to_owned()).collect()
    }

    pub fn edit(&mut self, spec: Value) {
        self.world.patch(JOB, "/spec", &spec);
        self.settle();
    }

    pub fn wait(&mut self, seconds: i64) {
        self.world.now += SignedDuration::from_secs(seconds);
        self.settle();
    }

    /// Runs everything until nothing changes.
    pub fn settle(&mut self) {
        let is_settled = (0..40).any(|_| {
            let before = (self.world.version, self.poll.clone());
            self.world.step();
            self.world.names("Pod").iter().for_each(|pod| self.run_kubelet(pod));
            self.poll = self.ask_ray();
            self.pass(true);
            before == (self.world.version, self.poll.clone())
        });
        assert!(is_settled, "the plans never end: {:#?}", self.status());
    }

    /// One pass over the job. Without `acts`, the reconciler dies once the status is written.
    pub fn pass(&mut self, acts: bool) {
        if !self.exists() {
            return;
        }
        let (job, now) = (self.job(), self.world.now);
        let children = &self.children(&job);
        let rules =
            &Rules { domain: "cluster.local".into(), keeps_history: true, up_since: self.up_since };
        let plan = job::plan(&Observed { view: &job, children, refusal: None, rules, now });
        assert!(plan.requeue.is_none_or(|time| time > now), "it would plan without end");
        if plan.status != job.status {
            self.world.patch(JOB, "", &json!({"status": null}));
            self.world.patch(JOB, "", &json!({"status": plan.status}));
            self.history.extend(plan.ended);
        }
        for action in plan.actions.into_iter().filter(|_| acts) {
            self.world.version += 1;
            self.take(&job, action);
        }
        let is_released = self.exists() && self.job().object.finalizers.is_empty();
        if job.object.meta.deleting && is_released {
            self.world.delete(JOB);
        }
    }

    fn children(&self, job: &JobView) -> Children {
        let clusters = || self.world.all("RayCluster").into_iter().map(view::<ClusterView>);
        let run = job.record().and_then(|record| record.run.as_ref());
        let name = run.map_or(&job.status.ray_cluster_name, |run| &run.cluster);
        let submitters = self.pods("submitter");
        Children {
            gate: None,
            cluster: clusters().find(|cluster| cluster.object.key.name == *name),
            pods: self.world.pods(name),
            crashes: self.crashes.clone(),
            owned_clusters: clusters().filter(|cluster| !cluster.is_bare()).collect(),
            submitters: submitters
                .iter()
                .map(|it| view::<SubmitterView>(self.world.get(it)).0.clone())
                .collect(),
            services: self.world.children(&job.object),
            poll: self.poll.clone(),
            queues: self.world.queues(&job.object),
            is_stored: self.is_stored,
            clusters_held_back: None,
        }
    }

    fn take(&mut self, job: &JobView, action: Action) {
        match action {
            Action::Job(JobAction::Patch(patch)) => {
                self.world.take(&job.object, Action::PatchService(patch))
            }
            Action::Job(JobAction::DeleteSelf) => self.world.delete(JOB),
            Action::Job(JobAction::CreateSubmitter(pod)) => {
                self.world.create(pod, job.object.as_owner())
            }
            Action::Job(
                JobAction::DeleteSubmitter(pod)
                | JobAction::DeleteLeftover { pod, .. }
                | JobAction::Abandon { pod, .. },
            ) => self.world.delete(&pod.name),
            Action::DeleteCluster { cluster, .. } => {
                let pods = self.world.pods(&cluster.name);
                let stuck = pods.iter().filter(|pod| pod.is_unreachable);
                let stuck = Vec::from_iter(stuck.map(|pod| self.world.get(&pod.meta.name).clone()));
                self.world.delete(&cluster.name);
                self.world.objects.extend(stuck.clone());
                stuck.iter().for_each(|pod| self.terminate(name(pod)));
                self.forget(&cluster.name);
            }
            action => self.world.take(&job.object, action),
        }
    }

    /// Starts the pod, or takes its submitter one step further.
    pub fn run_kubelet(&mut self, name: &str) {
        let pod = self.world.get(name).clone();
        if pod["status"].is_null() {
            self.world.patch(name, "/spec", &json!({"nodeName": name}));
            self.world.set_ready(name, true);
            return self
                .set_container(name, json!({"state": {"running": {"startedAt": self.world.now}}}));
        }
        let container = items(&pod["spec"]["containers"]).last().unwrap();
        let variable = |name: &str| {
            items(&container["env"]).iter().find(|it| it["name"] == name)?["value"].as_str()
        };
        let Some((address, id)) =
            variable("RAY_DASHBOARD_ADDRESS").zip(variable("RAY_JOB_SUBMISSION_ID"))
        else {
            return;
        };
        let is_sidecar = pod["metadata"]["labels"][label::NODE_TYPE] == "head";
        let is_gated =
            is_sidecar && pod["metadata"]["annotations"]["slipway.dev/may-submit"].is_null();
        let cluster = address.split("-head-svc").next().unwrap();
        let may_run = pod["status"]["phase"] == "Running" && !is_gated && !self.submitters_hang;
        let Some(session) = self.session(cluster).filter(|_| may_run) else { return };
        let submits = container["args"][0].as_str().is_none_or(|it| it.contains("ray job submit"));
        let is_first_try = self.have_submitted.insert(pod["metadata"]["uid"].to_string());
        let is_refused = submits && is_first_try && !self.submit(cluster, id);
        let found = self.executions.iter().find(|it| it.session == session && it.id == id);
        match found.and_then(|execution| execution.state).filter(|_| !is_refused) {
            _ if is_sidecar => {}
            None => self.exit(name, 1, "Error"),
            Some(state) if state.has_ended() => self.exit(name, 0, "Completed"),
            Some(_) => {}
        }
    }

    fn set_container(&mut self, pod: &str, mut fields: Value) {
        fields["name"] = self.world.get(pod)["spec"]["containers"][0]["name"].clone();
        self.world.patch(pod, "/status", &json!({"containerStatuses": [fields]}));
    }

    /// Ends the pod's first container, which is not restarted.
    pub fn exit(&mut self, pod: &str, code: i32, reason: &str) {
        let exit = json!({"exitCode": code, "reason": reason, "message": "last words", "finishedAt": self.world.now});
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        self.world.patch(pod, "", &json!({"status": {"phase": phase}}));
        self.set_container(pod, json!({"state": {"terminated": exit}}));
        if self.world.get(pod)["metadata"]["labels"][label::NODE_TYPE].is_string() {
            let view = view::<PodView>(self.world.get(pod));
            self.crashes.note(&view, self.world.now);
            self.lose(&view);
        }
    }

    /// Restarts Ray in the head, which keeps its address.
    pub fn restart_in_place(&mut self, head: &str, reason: &str) {
        let pod = view::<PodView>(self.world.get(head));
        let exit = json!({"exitCode": 137, "reason": reason, "finishedAt": self.world.now});
        let restarted = json!({"restartCount": pod.restarts + 1, "state": {"running": {}}, "lastState": {"terminated": exit}});
        self.set_container(head, restarted);
        self.lose(&pod);
    }

    /// Deletes the pod so quickly that no pass sees it go.
    pub fn delete_pod(&mut self, pod: &str) {
        let object = self.world.get(pod).clone();
        self.world.delete(pod);
        self.world.version += 1;
        if object["metadata"]["labels"][label::NODE_TYPE].is_string() {
            self.lose(&view::<PodView>(&object));
        }
    }

    /// Marks the pod as the node controller does once its node is silent.
    pub fn silence(&mut self, pod: &str) {
        let condition = |name, status| json!({"type": name, "status": status, "lastTransitionTime": self.world.now});
        let conditions = json!([condition("Ready", "False"), condition("ContainersReady", "True")]);
        self.world.patch(pod, "/status", &json!({"conditions": conditions}));
    }

    pub fn terminate(&mut self, object: &str) {
        let grace = if object == JOB { 0 } else { 30 };
        let ends = self.world.now + SignedDuration::from_secs(grace);
        let metadata = json!({"deletionTimestamp": ends, "deletionGracePeriodSeconds": grace});
        self.world.patch(object, "/metadata", &metadata);
    }

    /// Ray forgets its jobs with its head, and the entrypoint crashes without a worker.
    fn lose(&mut self, pod: &PodView) {
        if pod.is_head {
            self.forget(&pod.cluster.name);
        } else if self.running().is_some_and(|execution| execution.cluster == pod.cluster.name) {
            self.end(RayJobState::Failed);
        }
    }

    fn forget(&mut self, cluster: &str) {
        self.executions
            .iter_mut()
            .filter(|it| it.cluster == cluster)
            .for_each(|it| it.state = None);
    }

    fn head(&self, cluster: &str) -> Option<PodView> {
        let pods = self.world.pods(cluster);
        current_head(&pods).filter(|head| head.running && head.ended.is_none()).cloned()
    }

    fn session(&self, cluster: &str) -> Option<String> {
        self.head(cluster).map(|head| format!("{}/{}", head.meta.uid, head.restarts))
    }

    /// Returns false if Ray already has the id.
    pub fn submit(&mut self, cluster: &str, id: &str) -> bool {
        let session = self.session(cluster).expect("the cluster has a head");
        if self.executions.iter().any(|it| it.session == session && it.id == id) {
            return false;
        }
        self.world.version += 1;
        self.executions.push(Execution {
            id: id.to_owned(),
            cluster: cluster.to_owned(),
            session,
            since: self.world.now + SignedDuration::from_millis(self.executions.len() as i64),
            state: Some(RayJobState::Running),
            has_finished: false,
            ended_at: None,
        });
        true
    }

    pub fn running(&mut self) -> Option<&mut Execution> {
        self.executions.iter_mut().find(|it| it.state == Some(RayJobState::Running))
    }

    /// Ends the entrypoint, if it runs.
    pub fn end(&mut self, state: RayJobState) {
        let now = self.world.now;
        if let Some(execution) = self.running() {
            execution.state = Some(state);
            execution.has_finished = state == RayJobState::Succeeded;
            execution.ended_at = Some(now);
        }
    }

    /// What the poller does.
    pub fn ask_ray(&mut self) -> Option<Arc<JobPoll>> {
        let job = self.exists().then(|| self.job())?;
        let (run, record) = (job.live_run()?, job.record()?);
        let known = self.poll.as_ref().filter(|poll| poll.is_about(&job.object.meta.uid, run));
        let ended = known.and_then(|poll| poll.ended_job()).cloned();
        let session = self.session(&run.cluster).filter(|_| self.is_dashboard_up);
        if session.as_ref().is_some_and(|session| is_to_be_submitted(run, session)) {
            self.submit(&run.cluster, &run.id);
        }
        let is_it = |it: &&Execution| {
            Some(&it.session) == session.as_ref()
                && it.id == run.id
                && (run.submitted_at.is_some() || record.past_submission != Some(it.since))
        };
        let found = self.executions.iter().find(is_it).cloned();
        let details = ended.or(found.and_then(|it| it.details()));
        if details.is_some() && run.stop.is_some() && may_be_submitted(run) && self.obeys_stop {
            self.end(RayJobState::Stopped);
        }
        let answer = match (details, session) {
            (Some(job), _) => {
                Answer::Found(RayJobDetails { nodes: self.nodes.clone(), ..job }.into())
            }
            (None, Some(session)) => Answer::Absent { session },
            (None, None) => Answer::Unreachable("no answer".into()),
        };
        Some(Arc::new(JobPoll {
            job_uid: job.object.meta.uid.clone(),
            run_since: run.since,
            id: run.id.clone(),
            inquiry: record.inquiry,
            head_uid: self.head(&run.cluster).map(|head| head.meta.uid).unwrap_or_default(),
            head_restarts: self.head(&run.cluster).map_or(0, |head| head.restarts),
            answer,
        }))
    }
}

impl Execution {
    fn details(&self) -> Option<RayJobDetails> {
        let state = self.state?;
        Some(RayJobDetails {
            job_uid: None,
            state,
            submitted_at: self.since,
            ended_at: self.ended_at,
            exit_code: match state {
                RayJobState::Succeeded => Some(0),
                RayJobState::Failed => Some(3),
                _ => None,
            },
            error_type: String::new(),
            output: if state.has_ended() { "secret output".into() } else { String::new() },
            nodes: NodeLiveness::Alive,
        })
    }
}
