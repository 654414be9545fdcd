//! Reads of pods' logs, which run in the background so that an unreachable node delays no pass.

use std::collections::HashMap;

use futures::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use slipway_messages::internal::LogTail;
use slipway_reconcile::{Key, Meta, journal};
use slipway_runtime::pod_log;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::memory::{Memory, OutputCheck};
use crate::observe::JobView;
use crate::plan::{Action, Edit, Target};
use crate::reconciler::JobReconciler;
use crate::share::LARGEST_SHARE;
use crate::tails::{self, TailRequest, last_lines, last_time};

/// By the job's key, until a pass has taken what they found.
#[derive(Default)]
pub struct LogReads(Mutex<HashMap<Key, Vec<Read>>>);

struct Read {
    job_uid: String,
    /// The pod whose tails are read. `None` for a check of when the pods last printed.
    pod: Option<String>,
    found: oneshot::Receiver<Found>,
}

enum Found {
    Tails(Vec<LogTail>),
    OutputCheck(OutputCheck),
}

impl LogReads {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Whether some of the job's log tails have not been handed to the reporter yet.
    pub fn has_tails(&self, key: &Key, job_uid: &str) -> bool {
        self.any(key, |read| read.pod.is_some() && read.job_uid == job_uid)
    }

    pub fn is_reading(&self, key: &Key, pod: &Meta) -> bool {
        self.any(key, |read| read.pod.as_ref() == Some(&pod.name))
    }

    /// Whether the action would delete a log that is being read, or repeat a read.
    pub fn must_delay(&self, key: &Key, action: &Action) -> bool {
        match action {
            Action::Edit(pod, Edit::RemoveFinalizer)
            | Action::Delete(Target::Pod | Target::PodByForce, pod) => self.is_reading(key, pod),
            Action::Delete(Target::Job, job) => self.has_tails(key, &job.uid),
            Action::ReadLastOutput(_) => self.any(key, |read| read.pod.is_none()),
            _ => false,
        }
    }

    fn any(&self, key: &Key, matches: impl Fn(&Read) -> bool) -> bool {
        self.0.lock().get(key).is_some_and(|reads| reads.iter().any(matches))
    }

    /// Removes the reads that have ended, and returns their results, each with its job's UID.
    fn take_ended(&self, key: &Key) -> Vec<(String, Found)> {
        let mut all = self.0.lock();
        let mut ended = Vec::new();
        let Some(reads) = all.get_mut(key) else { return ended };
        reads.retain_mut(|read| match read.found.try_recv() {
            Ok(found) => {
                ended.push((read.job_uid.clone(), found));
                false
            }
            Err(error) => error == TryRecvError::Empty,
        });
        if reads.is_empty() {
            all.remove(key);
        }
        ended
    }
}

impl JobReconciler {
    /// Each pod is read separately, so that an unreachable node delays only its own pods.
    pub fn read_tails(&self, key: &Key, uid: &str, wanted: Vec<TailRequest>) {
        let mut by_pod = HashMap::<String, Vec<TailRequest>>::new();
        wanted.into_iter().for_each(|it| by_pod.entry(it.log.pod.clone()).or_default().push(it));
        for (pod, wanted) in by_pod {
            let engine = self.engine.clone();
            let namespace = key.namespace.clone();
            let job_uid = uid.to_owned();
            self.start_read(key, uid, Some(pod), async move {
                Found::Tails(tails::read(&engine, &namespace, &job_uid, wanted).await)
            });
        }
    }

    pub fn read_last_output(&self, key: &Key, uid: &str, containers: Vec<(Meta, String)>) {
        let client = self.engine.driver.kube.client();
        let namespace = key.namespace.clone();
        self.start_read(key, uid, None, async move {
            Found::OutputCheck(last_output(&client, &namespace, containers).await)
        });
    }

    /// Hands log tails to the reporter, and the time of the last output to the job's next plan.
    pub fn take_finished_reads(&self, key: &Key, job: Option<&JobView>, memory: &mut Memory) {
        for (uid, found) in self.log_reads.take_ended(key) {
            match found {
                // If the job is gone, they are sent with its last report.
                Found::Tails(tails) => self.engine.driver.reporter.attach_logs(&uid, tails),
                Found::OutputCheck(check) if job.is_some_and(|it| it.meta.uid == uid) => {
                    memory.record_output(check);
                }
                Found::OutputCheck(_) => {}
            }
        }
    }

    fn start_read(
        &self,
        key: &Key,
        job_uid: &str,
        pod: Option<String>,
        read: impl Future<Output = Found> + Send + 'static,
    ) {
        let (sender, found) = oneshot::channel();
        let started = Read { job_uid: job_uid.to_owned(), pod, found };
        self.log_reads.0.lock().entry(key.clone()).or_default().push(started);
        let jobs = self.jobs.clone();
        let key = key.clone();
        tokio::spawn(async move {
            if sender.send(read.await).is_ok() {
                jobs.enqueue(key);
            }
        });
    }
}

/// When the replicas last printed, from the last line of one container in each pod.
async fn last_output(
    client: &kube::Client,
    namespace: &str,
    containers: Vec<(Meta, String)>,
) -> OutputCheck {
    let mut output = OutputCheck { asked_at: Timestamp::now(), ..OutputCheck::default() };
    let read = |(pod, container): (Meta, String)| async move {
        (pod_log::read(client, namespace, &pod.name, &last_lines(&container, 1)).await, pod)
    };
    let mut answers = futures::stream::iter(containers).map(read).buffer_unordered(LARGEST_SHARE);
    while let Some((answer, pod)) = answers.next().await {
        match answer.map(|output| (last_time(&output), output.is_empty())) {
            // The time is capped, so that a node whose clock is ahead does not hide a stall.
            Ok((Some(time), _)) => {
                output.last_output = output.last_output.max(time.min(Timestamp::now()))
            }
            Ok((None, true)) => drop(output.blank.insert(pod.uid)),
            // The line is so long that its time was cut off, as a progress bar's is.
            Ok((None, false)) => output.last_output = Timestamp::now(),
            Err(error) => {
                let why = format!("the log of pod {} cannot be read ({error}).", pod.name);
                output.unreadable = Some(journal::head(&why, 1024));
                break;
            }
        }
    }
    output
}
