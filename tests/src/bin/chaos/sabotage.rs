//! Forges one breach of each guarantee into a clean run's evidence, to show that the checker sees it.

use serde_json::{Value, json};

use crate::check::{self, Guarantee};
use crate::evidence::{Change, Evidence, Fate, OWNER, UID, text};
use crate::load::{QUEUED, QUOTA};

type Forgery = fn(&mut Evidence) -> Option<()>;

const FORGERIES: [(Guarantee, Forgery); 18] = [
    (Guarantee::OnePodPerIndex, |all| {
        let twin = another(&all.pods.first()?.object, "twin");
        all.pods.insert(1, twin);
        Some(())
    }),
    (Guarantee::FinishedWorkStaysFinished, |all| {
        let job = retried(all)?;
        let done = all.pods.iter().rfind(|pod| text(&pod.object, OWNER) == job)?;
        let mut again = another(&done.object, "again");
        again.object["metadata"]["annotations"]["slipway.dev/attempt"] = json!("9");
        all.pods.extend([again.clone(), Change { is_gone: true, ..again }]);
        Some(())
    }),
    (Guarantee::QuotaHolds, |all| {
        let mut pod = all.pods.first()?.object.clone();
        pod["metadata"]["namespace"] = json!(QUEUED[0]);
        all.pods.extend((0..=QUOTA * QUEUED.len()).map(|n| another(&pod, &n.to_string())));
        Some(())
    }),
    (Guarantee::NoGrantLeaks, |all| set(all.queues.first_mut()?, "/status/admitted", json!(1))),
    (Guarantee::NoPodIsLeftHeld, |all| {
        all.pods.push(another(&all.pods.first()?.object, "held"));
        Some(())
    }),
    (Guarantee::RetriesNeverReset, |all| set(last_seen(all)?, "/status/slipway/retries", json!(0))),
    (Guarantee::OnlyFailuresUseRetries, |all| {
        all.exits.values_mut().for_each(|exit| exit.stopped = true);
        Some(())
    }),
    (Guarantee::OutcomeIsTrue, |all| {
        let job = retried(all)?;
        all.submitted.get_mut(&job)?.fate = Fate::FailsAfter(1);
        Some(())
    }),
    (Guarantee::OutcomeIsFinal, |all| set(last_seen(all)?, "/status/conditions", json!([]))),
    (Guarantee::WaitsSayWhy, |all| {
        set(last_seen(all)?, "/status/slipway", json!({"phase": "Queued"}))
    }),
    (Guarantee::DeletionFinishes, |all| {
        let job = retried(all)?;
        all.jobs.get_mut(&job)?.pop().map(drop)
    }),
    (Guarantee::WorkOutlastsOutages, |all| {
        all.stalled.push("forged".to_owned());
        Some(())
    }),
    (Guarantee::EventsAreComplete, |all| {
        let is_lost = |subject: &str| subject.ends_with(".retries.restarting");
        all.stream.retain(|message| !is_lost(&message.subject));
        all.heard.retain(|message| !is_lost(&message.subject));
        Some(())
    }),
    (Guarantee::EventsAreWellFormed, |all| {
        set(&mut all.stream.first_mut()?.body, "/id", json!(""))
    }),
    (Guarantee::RepeatsAreIdentical, |all| {
        set(&mut all.heard.first_mut()?.body, "/time", json!(""))
    }),
    (Guarantee::HistoryMatchesStream, |all| all.history.values_mut().find_map(Vec::pop).map(drop)),
    (Guarantee::MessagesAreSmall, |all| {
        all.largest_message = 1 << 20;
        Some(())
    }),
    (Guarantee::NothingCrashes, |all| {
        all.crashes.push("forged".to_owned());
        Some(())
    }),
];

pub fn unnoticed(clean: &Evidence) -> Vec<Guarantee> {
    let is_noticed = |guarantee: Guarantee, forge: Forgery| {
        let mut forged = clean.clone();
        forge(&mut forged).is_some()
            && check::violations(&forged).iter().any(|found| found.guarantee == guarantee)
    };
    let missed = FORGERIES.into_iter().filter(|(guarantee, forge)| !is_noticed(*guarantee, *forge));
    missed.map(|(guarantee, _)| guarantee).collect()
}

/// The UID of the drill's job, which used a retry, succeeded and expired.
fn retried(all: &Evidence) -> Option<String> {
    all.submitted.iter().find(|(_, job)| job.name == "retries").map(|(uid, _)| uid.clone())
}

fn last_seen(all: &mut Evidence) -> Option<&mut Value> {
    let job = retried(all)?;
    Some(&mut all.jobs.get_mut(&job)?.last_mut()?.object)
}

fn set(object: &mut Value, pointer: &str, value: Value) -> Option<()> {
    *object.pointer_mut(pointer)? = value;
    Some(())
}

fn another(pod: &Value, uid: &str) -> Change {
    let mut object = pod.clone();
    set(&mut object, UID, json!(uid));
    Change { is_gone: false, object }
}
