//! Polls the dashboard of each job's cluster, and makes the calls that the job's record asks for:
//! the submission in `HTTPMode`, and the stop.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_reconcile::{Key, KubeEvent};
use slipway_resources::ray::{self, RayJobSpec, RayJobState, Run};

use super::serve::DashboardClient;
use super::transport::{HeadClient, HeadError};
use super::{Dashboards, POLL_WHILE_CHANGING, read_token};
use crate::engine::Engine;
use crate::heartbeats::Heartbeats;
use crate::observe::{
    Answer, JobPoll, JobView, PodView, RayJobDetails, current_head, is_to_be_submitted,
    may_be_submitted,
};
use crate::render::{ParsedCluster, submission_options};

const POLL_WHILE_RUNNING: Duration = Duration::from_secs(3);

pub struct JobPolls {
    dashboards: Arc<Dashboards>,
    jobs: Mutex<HashMap<Key, JobState>>,
}

/// What one poll caches for the next. A restart may lose all of it.
#[derive(Clone, Default)]
struct JobState {
    poll: Option<Arc<JobPoll>>,
    token: Option<String>,
    heartbeats: Heartbeats,
}

struct Poll<'a> {
    engine: &'a Engine,
    view: &'a JobView,
    run: &'a Run,
}

impl JobPolls {
    pub fn new(dashboards: Arc<Dashboards>) -> Self {
        Self { dashboards, jobs: Mutex::default() }
    }

    pub fn latest(&self, job: &Key) -> Option<Arc<JobPoll>> {
        self.jobs.lock().get(job)?.poll.clone()
    }

    /// Call this on becoming the leader, because another leader may have moved the jobs on.
    pub fn forget_all(&self) {
        self.jobs.lock().clear();
    }

    /// Returns the delay until the next poll, or `None` if the job is not to be polled.
    pub async fn poll(&self, engine: &Engine, key: &Key) -> Option<Duration> {
        let is_ours = engine.jobs.observe_only().is_none();
        let view = engine.jobs.get(key).filter(|it| is_ours && it.object.meta.unreadable.is_none());
        let Some((view, run)) = view.as_deref().and_then(|view| Some((view, view.live_run()?)))
        else {
            self.jobs.lock().remove(key);
            return None;
        };
        let job_uid = view.object.meta.uid.clone();
        let mut state = self.jobs.lock().get(key).cloned().unwrap_or_default();
        if !state.poll.as_ref().is_some_and(|poll| poll.is_about(&job_uid, run)) {
            state = JobState::default();
        }
        let cluster = engine.clusters.get(&Key::new(&key.namespace, &run.cluster));
        let pods = cluster.as_ref().map(|it| engine.pods_of(&it.object)).unwrap_or_default();
        let parsed = cluster.as_ref().and_then(|view| ParsedCluster::read(&view.object));
        let head = current_head(&pods).filter(|head| head.running && head.ended.is_none());
        // A head that has the job is asked even when its probe fails.
        let head = head.filter(|head| head.is_ready() || run.head.is_some() || run.is_adopted);

        let ended = state.poll.as_ref().and_then(|poll| poll.ended_job());
        let mut answer = match (ended, head.zip(parsed)) {
            (Some(job), _) => Answer::Found(Box::new(job.clone())),
            (None, None) => {
                Answer::Unreachable(format!("The head of cluster {} is not up.", run.cluster))
            }
            (None, Some((pod, cluster))) => {
                let asked = self.ask(Poll { engine, view, run }, pod, &cluster, &mut state).await;
                asked.unwrap_or_else(|error| {
                    state.token.take_if(|_| !error.is_unreachable);
                    Answer::Unreachable(error.message)
                })
            }
        };
        if let Answer::Found(job) = &mut answer
            && job.state == RayJobState::Failed
        {
            // The head's node has just shown life by answering.
            let workers = pods.iter().filter(|pod| pod.running && pod.is_live());
            let nodes = workers.filter(|pod| head.is_none_or(|head| head.node != pod.node));
            let nodes =
                BTreeSet::from_iter(nodes.map(|pod| &*pod.node).filter(|it| !it.is_empty()));
            job.nodes = state.heartbeats.check(&engine.kube, nodes).await;
        }

        let is_steady = run.stop.is_none()
            && matches!(&answer, Answer::Found(job) if job.state == RayJobState::Running);
        let poll = JobPoll {
            job_uid,
            run_since: run.since,
            id: run.id.clone(),
            inquiry: view.record()?.inquiry,
            head_uid: head.map(|head| head.meta.uid.clone()).unwrap_or_default(),
            head_restarts: head.map_or(0, |head| head.restarts),
            answer,
        };
        let has_changed = state.poll.as_deref() != Some(&poll);
        state.poll = Some(Arc::new(poll));
        self.jobs.lock().insert(key.clone(), state);
        if has_changed {
            engine.jobs.enqueue(key.clone());
        }
        Some(if is_steady { POLL_WHILE_RUNNING } else { POLL_WHILE_CHANGING })
    }

    async fn ask(
        &self,
        poll: Poll<'_>,
        pod: &PodView,
        cluster: &ParsedCluster<'_>,
        state: &mut JobState,
    ) -> Result<Answer, HeadError> {
        let namespace = &cluster.object.key.namespace;
        let secret = cluster.dashboard_secret(pod);
        let token = read_token(poll.engine, namespace, secret, &mut state.token).await?;
        let large_response_lock = &*self.dashboards.large_response_lock(namespace);
        let head = HeadClient { transport: &self.dashboards.transport, pod, large_response_lock };
        poll.run(&DashboardClient { head, port: cluster.dashboard_port(), token }).await
    }
}

impl Poll<'_> {
    async fn run(&self, ray: &DashboardClient<'_>) -> Result<Answer, HeadError> {
        let id = &self.run.id;
        if ray::is_submission_id(id)
            && let Some(job) = ray.job(id).await?
        {
            return self.follow(ray, job).await;
        }
        // Asked second, so that a head which restarts in between shows as the new one.
        let session = ray.session().await?;
        let is_due = is_to_be_submitted(self.run, &session) && self.is_current().await;
        let Some(submission) = is_due.then(|| self.submission()).flatten() else {
            return Ok(Answer::Absent { session });
        };
        let refusal = ray.submit(&submission).await?;
        // Ray also refuses an id that it has, as from an earlier request whose answer was lost.
        match (ray.job(id).await?, refusal) {
            (Some(job), _) => {
                let event = KubeEvent::normal("Submitted", format!("Submitted {id} to Ray"));
                self.engine.record(&self.view.object, event);
                self.follow(ray, job).await
            }
            (None, Some(why)) => Ok(Answer::Refused(why)),
            (None, None) => Ok(Answer::Unreachable(format!("Ray took {id}, and has lost it."))),
        }
    }

    async fn follow(
        &self,
        ray: &DashboardClient<'_>,
        job: RayJobDetails,
    ) -> Result<Answer, HeadError> {
        if job.job_uid.as_ref().is_some_and(|uid| *uid != self.view.object.meta.uid) {
            return Ok(Answer::Refused(format!("another RayJob has the id {}", self.run.id)));
        }
        let is_past = self.view.record().is_some_and(|record| {
            self.run.submitted_at.is_none() && record.past_submission == Some(job.submitted_at)
        });
        if is_past {
            return Ok(Answer::Absent { session: ray.session().await? });
        }
        if !job.state.has_ended() && self.run.stop.is_some() && may_be_submitted(self.run) {
            ray.stop(&self.run.id).await?;
        }
        Ok(Answer::Found(Box::new(job)))
    }

    /// Whether the cached job is the latest, and so has not been told to stop.
    async fn is_current(&self) -> bool {
        let object = &self.view.object;
        let latest = self.engine.jobs.latest(&object.key).await;
        latest.ok().flatten().is_some_and(|it| it.version == object.meta.version && !it.deleting)
    }

    /// `None` while the job's spec is not valid.
    fn submission(&self) -> Option<Value> {
        let object = &self.view.object;
        let is_valid = !ray::check_job(&object.manifest()).has_errors();
        let spec = RayJobSpec::deserialize(&object.spec).ok().filter(|_| is_valid)?;
        let required =
            [("entrypoint", json!(spec.command())), ("submission_id", json!(self.run.id))];
        Some(submission_options(&spec, &object.meta.uid).into_iter().chain(required).collect())
    }
}
