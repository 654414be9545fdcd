//! Tests the checker: injects violations of each guarantee into a clean run's evidence, and expects
//! each to be detected. Each injection changes the evidence as the real violation would.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_tests::ray::RunEnd;

use crate::check::{self, Guarantee, Guarantee::*, MAX_UNEXPLAINED_WAIT};
use crate::evidence::{
    Change, ContainerRun, Evidence, ExitCause, OWNER, UID, is_gated, ray_role, text,
};
use crate::load::{QUEUED, QUOTA, builds, ray_jobs};

type Injection = fn(&mut Evidence) -> Option<()>;

const INJECTIONS: &[(Guarantee, &str, Injection)] = &[
    (OnePodPerIndex, "a replica has a second pod", |all| {
        let duplicate = copy_with_uid(all.pods.first()?, "twin");
        all.pods.insert(1, duplicate);
        Some(())
    }),
    (FinishedWorkStaysFinished, "a finished index runs again under the same attempt", |all| {
        run_again(all, "retries", 0)
    }),
    (FinishedWorkStaysFinished, "a finished index runs again under the next attempt", |all| {
        run_again(all, "retries", 1)
    }),
    (FinishedWorkStaysFinished, "a finished rank runs again under the same attempt", |all| {
        run_again(all, "regroups", 0)
    }),
    (FinishedWorkStaysFinished, "a job that has ended gets a pod", |all| {
        let job = uid(all, "retries")?;
        let mut pod =
            copy_with_uid(all.pods.iter().find(|it| text(&it.object, OWNER) == job)?, "late");
        set(&mut pod.object, "/metadata/resourceVersion", json!(u64::MAX.to_string()))?;
        all.pods.push(pod);
        Some(())
    }),
    (JobsRestartWhole, "a finished rank runs again alone", |all| run_again(all, "regroups", 1)),
    (JobsRestartWhole, "an old rank runs on beside the new ones", |all| {
        let job = uid(all, "regroups")?;
        all.runs.iter_mut().find(|run| run.job == job)?.end =
            Some((Timestamp::now(), ExitCause::Stopped));
        Some(())
    }),
    (QuotaHolds, "a queue's namespace has one pod too many", |all| {
        let mut pod = all.pods.first()?.clone();
        set(&mut pod.object, "/metadata/namespace", json!(QUEUED[0]))?;
        all.pods.extend((0..=QUOTA * QUEUED.len()).map(|n| copy_with_uid(&pod, &n.to_string())));
        Some(())
    }),
    (QuotaHolds, "pods that Slipway only queues lose their gates without a grant", |all| {
        let mut pod = gated_pod(all)?;
        set(&mut pod.object, "/spec/schedulingGates", json!([]))?;
        all.pods.extend((0..=QUOTA * QUEUED.len()).map(|n| copy_with_uid(&pod, &n.to_string())));
        Some(())
    }),
    (BillsAreTrue, "a pod is charged until its grant ends", |all| {
        *all.end.usage.get_mut(text(&all.pods.first()?.object, UID))? += 5.0;
        Some(())
    }),
    (BillsAreTrue, "the pod that ran longest is not charged", |all| {
        let uids = all.pods.iter().map(|pod| text(&pod.object, UID));
        let charged = uids.filter_map(|uid| Some((uid, *all.end.usage.get(uid)?)));
        let (longest, _) = charged.max_by(|a, b| a.1.total_cmp(&b.1))?;
        all.end.usage.remove(longest).map(drop)
    }),
    (BillsAreTrue, "a pod that never had a node is charged", |all| {
        all.pods.push(copy_with_uid(&gated_pod(all)?, "waiting"));
        all.end.usage.insert("waiting".to_owned(), 0.5);
        Some(())
    }),
    (NoPodIsLeftHeld, "a pod keeps its gate", |all| {
        all.pods.push(copy_with_uid(&gated_pod(all)?, "waiting"));
        Some(())
    }),
    (NoPodIsLeftHeld, "a Job stays suspended", |all| {
        all.external.push("forgotten".to_owned());
        Some(())
    }),
    (NoGrantLeaks, "an idle queue has a job admitted", |all| {
        all.end.queues.first_mut()?["status"]["admitted"] = json!(1);
        Some(())
    }),
    (NoPodIsLeftHeld, "a pod keeps its finalizer", |all| {
        let mut pod = copy_with_uid(all.pods.first()?, "held");
        Arc::make_mut(&mut pod.object)["metadata"]["finalizers"] = json!(["slipway.dev/outcome"]);
        all.pods.push(pod);
        Some(())
    }),
    (RetriesNeverReset, "a retry is forgotten", |all| {
        set(last_seen(all, "retries")?, "/status/slipway/retries", json!(0))
    }),
    (OnlyFailuresUseRetries, "a lost node uses a retry", |all| {
        rewrite_exit_causes(all, "retries", ExitCause::Crashed, ExitCause::LostNode)
    }),
    (OnlyFailuresUseRetries, "a restart in place after a reboot uses a retry", |all| {
        rewrite_exit_causes(all, "restarts", ExitCause::Crashed, ExitCause::LostNode)
    }),
    (OutcomeIsTrue, "a program that was stopped counts as a success", |all| {
        rewrite_exit_causes(all, "retries", ExitCause::Finished, ExitCause::Stopped)
    }),
    (OutcomeIsFinal, "an outcome is taken back", |all| {
        set(last_seen(all, "retries")?, "/status/conditions", json!([]))
    }),
    (WaitsSayWhy, "a job restarts and does not say why", |all| {
        let job = uid(all, "retries")?;
        let mut changes = all.changes.get_mut(&job)?.iter_mut();
        let waiting = changes.find(|it| it.record()["phase"] == "Restarting")?;
        set(&mut waiting.object, "/status/slipway/message", json!(""))
    }),
    (WaitsSayWhy, "a job only says that its pods are starting, while an image is missing", |all| {
        let job = uid(all, "regroups")?;
        let blocked = all.blocked_pods.iter_mut().find(|blocked| blocked.job == job)?;
        blocked.until = Some(blocked.since + MAX_UNEXPLAINED_WAIT);
        for change in all.changes.get_mut(&job)? {
            set(&mut change.object, "/status/slipway/reason", json!("PodsStarting"));
        }
        Some(())
    }),
    (DeletionFinishes, "a job outlives its time to live", |all| {
        let job = uid(all, "retries")?;
        all.changes.get_mut(&job)?.pop().map(drop)
    }),
    (WorkOutlastsOutages, "a retry waits for the stores to come back", |all| {
        let job = uid(all, "retries")?;
        let back = all.outage.until + SignedDuration::from_secs(1);
        let changes = all.changes.get_mut(&job)?.iter_mut();
        changes.filter(|it| it.record()["retries"] == 1).for_each(|it| it.at = back);
        Some(())
    }),
    (OneOutcomePerBuild, "a build that has ended runs again", |all| {
        let changes = all.changes.get_mut(&uid(all, builds::FIRST)?)?;
        changes.push(changes.last()?.clone());
        set(&mut changes.last_mut()?.object, "/status/slipway/phase", json!("Running"))
    }),
    (OneOutcomePerBuild, "a build's outcome is told twice", |all| {
        let build = uid(all, builds::FIRST)?;
        let events = all.end.history.get_mut(&build)?;
        events.push(events.last()?.clone());
        Some(())
    }),
    (BuildOutcomeIsTrue, "an image has the code of another edit", |all| {
        all.images.values_mut().for_each(|code| code.push('0'));
        Some(())
    }),
    (OneRayHead, "a cluster has a second head", |all| {
        let first = all.pods.iter().position(|pod| ray_role(&pod.object) == Some("head"))?;
        all.pods.insert(first + 1, copy_with_uid(&all.pods[first], "twin"));
        Some(())
    }),
    (TrafficHasACluster, "the cluster that serves is deleted", |all| {
        let active = all.end.applications.keys().next()?;
        let cluster =
            all.ray_children.iter().rfind(|it| it.object["metadata"]["name"] == **active)?;
        all.ray_children.push(Change { is_gone: true, ..cluster.clone() });
        Some(())
    }),
    (RayServesLatestEdit, "a head runs the first config still", |all| {
        *all.end.applications.values_mut().next()? = json!("first");
        Some(())
    }),
    (EntrypointRunsAreCounted, "a head that forgot a job is given it again", |all| {
        let first = all.end.entrypoints.iter().position(|run| run.name == ray_jobs::FIRST)?;
        let mut lost = all.end.entrypoints[first].clone();
        lost.end = Some((lost.since, RunEnd::LostHead));
        all.end.entrypoints.insert(first, lost);
        Some(())
    }),
    (EntrypointRunsAreCounted, "a retry begins while the last attempt runs", |all| {
        let first = all.end.entrypoints.iter_mut().find(|run| run.name == ray_jobs::FIRST)?;
        first.end.as_mut()?.0 = Timestamp::now();
        Some(())
    }),
    (RayJobOutcomeIsTrue, "an entrypoint that was stopped counts as a success", |all| {
        rewrite_run_ends(all, RunEnd::Finished, RunEnd::Stopped)
    }),
    (RayJobOutcomeIsTrue, "a RayJob fails for the loss of a worker", |all| {
        let job = last_seen(all, ray_jobs::FIRST)?;
        set(job, "/status/jobDeploymentStatus", json!("Failed"))?;
        rewrite_run_ends(all, RunEnd::Finished, RunEnd::LostWorker)
    }),
    (RayJobsLeaveNothing, "a RayJob that has ended keeps its cluster", |all| {
        let job = uid(all, ray_jobs::FIRST)?;
        let is_its =
            |it: &&Change| it.object["kind"] == "RayCluster" && text(&it.object, OWNER) == job;
        let cluster = copy_with_uid(all.ray_children.iter().find(is_its)?, "kept");
        all.ray_children.push(cluster);
        Some(())
    }),
    (EventsAreComplete, "an event is never published", |all| {
        let is_lost = |subject: &str| subject.ends_with(".retries.restarting");
        all.end.stream.retain(|message| !is_lost(&message.subject));
        all.published_events.retain(|message| !is_lost(&message.subject));
        Some(())
    }),
    (EventsAreComplete, "the stream loses its first event", |all| {
        all.end.stream.retain(|message| !message.subject.ends_with(".retries.created"));
        Some(())
    }),
    (EventsAreWellFormed, "an event has no id", |all| {
        set(&mut all.end.stream.first_mut()?.body, "/id", json!(""))
    }),
    (RepeatsAreIdentical, "an event comes again with another time", |all| {
        all.published_events.push(all.end.stream.first()?.clone());
        set(&mut all.published_events.last_mut()?.body, "/time", json!(Timestamp::now()))
    }),
    (HistoryMatchesStream, "history lacks an event", |all| {
        all.end.history.values_mut().find_map(Vec::pop).map(drop)
    }),
    (NotificationsArriveInOrder, "the endpoint never gets an event", |all| {
        let last = all.notifications.last()?.clone();
        all.notifications.retain(|event| *event != last);
        Some(())
    }),
    (NotificationsArriveInOrder, "an event overtakes the others", |all| {
        all.notifications.rotate_right(1);
        Some(())
    }),
    (MessagesAreSmall, "a report holds 600 KiB of labels", |all| {
        all.traffic.iter_mut().find(|(subject, _)| subject.contains(".report."))?.1 += 600 << 10;
        Some(())
    }),
    (MessagesAreSmall, "a status keeps every attempt", |all| {
        let job = last_seen(all, "retries")?;
        let attempts = vec![job["status"]["slipway"]["attempts"][0].clone(); 2000];
        set(job, "/status/slipway/attempts", attempts.into())
    }),
    (MessagesAreSmall, "a report is too large to be sent", |all| {
        all.end.stream.retain(|message| !message.subject.contains(".many-labels."));
        Some(())
    }),
    (LogsHoldNoObject, "a warning quotes a pod", |all| {
        let line = json!({"level": "WARN", "env": [{"name": "TOKEN", "value": all.extreme_tenant.canary}]});
        all.end.logs.values_mut().next()?.push_str(&line.to_string());
        Some(())
    }),
    (NothingCrashes, "a service ends with no signal", |all| {
        all.exits.first_mut()?.signal = None;
        Some(())
    }),
    (NothingCrashes, "a pass panics, and the service goes on", |all| {
        let log = all.end.logs.values_mut().next()?;
        let panic = "\nthread 'tokio-rt-worker' (7) panicked at src/plan.rs:1:1:\nno such role\n";
        log.insert_str(log.find('\n')?, panic);
        Some(())
    }),
];

/// The injections that go undetected or cannot be made, and the guarantees that have none.
pub fn undetected(clean: &Evidence) -> Vec<String> {
    let is_detected = |(guarantee, _, inject): &&(Guarantee, &str, Injection)| {
        let mut changed = clean.clone();
        inject(&mut changed).is_some() && check::is_violated(&changed, *guarantee)
    };
    let missed = INJECTIONS.iter().filter(|it| !is_detected(it)).map(|(_, what, _)| (*what).into());
    let untried = check::guarantees().filter(|it| INJECTIONS.iter().all(|(tried, ..)| tried != it));
    missed.chain(untried.map(|guarantee| format!("there is none for {guarantee:?}"))).collect()
}

/// Injections use the store outage's jobs, the first build and the first RayJob, which behave the
/// same in every run.
fn uid(all: &Evidence, name: &str) -> Option<String> {
    all.submitted.iter().find(|(_, job)| job.name == name).map(|(uid, _)| uid.clone())
}

fn gated_pod(all: &Evidence) -> Option<Change> {
    all.pods.iter().find(|pod| is_gated(&pod.object)).cloned()
}

fn last_seen<'a>(all: &'a mut Evidence, name: &str) -> Option<&'a mut Arc<Value>> {
    let job = uid(all, name)?;
    Some(&mut all.changes.get_mut(&job)?.last_mut()?.object)
}

/// Makes the last replica to finish run once more in a new pod, `later` attempts later.
fn run_again(all: &mut Evidence, name: &str, later: u32) -> Option<()> {
    let job = uid(all, name)?;
    let done = all.runs_of(&job).filter(|run| run.ended(ExitCause::Finished)).last()?.clone();
    let since = Timestamp::now();
    let attempt = done.attempt + later;
    let end = Some((since, ExitCause::Finished));
    all.runs.push(ContainerRun { pod: "again".to_owned(), attempt, since, end, ..done });
    Some(())
}

fn rewrite_exit_causes(
    all: &mut Evidence,
    name: &str,
    from: ExitCause,
    to: ExitCause,
) -> Option<()> {
    let job = uid(all, name)?;
    let runs = all.runs.iter_mut().filter(|run| run.job == job && run.ended(from));
    runs.for_each(|run| run.end = run.end.map(|(at, _)| (at, to)));
    Some(())
}

fn rewrite_run_ends(all: &mut Evidence, from: RunEnd, to: RunEnd) -> Option<()> {
    let mut runs = all.end.entrypoints.iter_mut();
    runs.rfind(|run| run.name == ray_jobs::FIRST && run.ended(from))?.end.as_mut()?.1 = to;
    Some(())
}

fn set(object: &mut Arc<Value>, pointer: &str, value: Value) -> Option<()> {
    *Arc::make_mut(object).pointer_mut(pointer)? = value;
    Some(())
}

fn copy_with_uid(pod: &Change, uid: &str) -> Change {
    let mut duplicate = Change { is_gone: false, ..pod.clone() };
    set(&mut duplicate.object, UID, json!(uid));
    duplicate
}
