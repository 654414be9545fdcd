//! Plays the scheduler and the kubelet, so that each program's true ending is known.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use slipway_tests::RawApi;
use tokio::sync::watch;

use crate::evidence::{Exit, Fate, OWNER, UID, is_deleting, pod_path, text};
use crate::witness::Record;

pub async fn start(api: &RawApi, record: Record) {
    let (api, mut changes) = (api.clone(), api.watch("/api/v1/pods").await);
    tokio::spawn(async move {
        let mut pods = HashMap::new();
        while let Some(change) = changes.recv().await {
            let uid = text(&change.object, UID).to_owned();
            if !change.is_gone && is_half_deleted(&change.object) {
                let (api, pod) = (api.clone(), change.object.clone());
                tokio::spawn(async move { remove(&api, &pod).await });
            }
            if change.is_new {
                let (sender, latest) = watch::channel(change.object);
                pods.insert(uid, sender);
                tokio::spawn(Pod { api: api.clone(), record: record.clone(), latest }.run());
            } else if change.is_gone {
                pods.remove(&uid);
            } else if let Some(sender) = pods.get(&uid) {
                sender.send_replace(change.object);
            }
        }
    });
}

struct Pod {
    api: RawApi,
    record: Record,
    latest: watch::Receiver<Value>,
}

impl Pod {
    async fn run(mut self) -> Option<()> {
        let pod = self.latest.borrow().clone();
        let (path, uid, job) = (pod_path(&pod), text(&pod, UID), text(&pod, OWNER));
        let metadata = json!({"name": pod["metadata"]["name"], "uid": uid});
        let binding = json!({"metadata": metadata, "target": {"name": "stand-in"}});
        self.api.send("POST", &format!("{path}/binding"), &binding).await.ok()?;
        let started = now();
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let running = json!({"running": {"startedAt": started}});
        let status = json!({"phase": "Running", "conditions": ready});
        self.write(|_| (status.clone(), running.clone())).await?;

        let fate = self.record.edit(|all| all.submitted.get(job).map(|job| job.fate))?;
        // Even a program that hangs ends some time, or an orphan would hold its quota for ever.
        let millis = if fate == Fate::Hangs { 60_000 } else { fastrand::u64(200..2500) };
        let stop = self.latest.wait_for(|pod| is_deleting(pod) || is_halted(pod));
        let _ = tokio::time::timeout(Duration::from_millis(millis), stop).await;

        let (own_code, on_signal) = (self.own_code(job, uid, fate), [0, 143][fastrand::usize(..2)]);
        let code = |pod: &Value| match (is_halted(pod), is_deleting(pod)) {
            (true, _) => 143,
            (_, true) => on_signal,
            _ => own_code,
        };
        let ended = self.write(|pod| {
            let (phase, reason) =
                if code(pod) == 0 { ("Succeeded", "Completed") } else { ("Failed", "Error") };
            let exit = json!({
                "exitCode": code(pod), "reason": reason, "startedAt": started, "finishedAt": now(),
            });
            let status =
                json!({"phase": phase, "reason": is_halted(pod).then_some("DeadlineExceeded")});
            (status, json!({"terminated": exit}))
        });
        let ended = ended.await?;
        let stopped = is_deleting(&ended) || is_halted(&ended);
        let exit = Exit { job: job.to_owned(), code: code(&ended), stopped };
        self.record.edit(|all| all.exits.insert(uid.to_owned(), exit));
        if is_deleting(&ended) {
            remove(&self.api, &ended).await;
        }
        Some(())
    }

    /// A failure is counted at once, so that two pods cannot both take a job's last one.
    fn own_code(&self, job: &str, uid: &str, fate: Fate) -> i32 {
        self.record.edit(|all| {
            let failures = all.exits.values().filter(|exit| exit.job == job && exit.code == 137);
            match fate {
                Fate::SucceedsAfter(limit) if failures.count() as u64 >= limit => 0,
                _ => {
                    let exit = Exit { job: job.to_owned(), code: 137, stopped: false };
                    all.exits.insert(uid.to_owned(), exit);
                    137
                }
            }
        })
    }

    /// Writes a status and a container state, on condition that the pod is still as `status` saw
    /// it. Returns that pod.
    async fn write(&mut self, status: impl Fn(&Value) -> (Value, Value)) -> Option<Value> {
        loop {
            let pod = self.latest.borrow_and_update().clone();
            let (mut status, state) = status(&pod);
            status["observedGeneration"] = pod["metadata"]["generation"].clone();
            status["containerStatuses"] = json!([{
                "name": pod["spec"]["containers"][0]["name"], "state": state,
                "image": "", "imageID": "", "ready": true, "restartCount": 0,
            }]);
            let metadata = json!({"resourceVersion": pod["metadata"]["resourceVersion"]});
            let patch = json!({"metadata": metadata, "status": status});
            if self.api.send("PATCH", &format!("{}/status", pod_path(&pod)), &patch).await.is_ok() {
                return Some(pod);
            }
            self.latest.changed().await.ok()?;
        }
    }
}

/// An API server marks a pod and then removes it. If it dies in between, a kubelet asks again.
fn is_half_deleted(pod: &Value) -> bool {
    let metadata = &pod["metadata"];
    metadata["deletionGracePeriodSeconds"] == 0 && metadata["finalizers"].is_null()
}

async fn remove(api: &RawApi, pod: &Value) {
    let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": text(pod, UID)}});
    let _ = api.send("DELETE", &pod_path(pod), &options).await;
}

fn is_halted(pod: &Value) -> bool {
    pod["spec"]["activeDeadlineSeconds"].is_number()
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
