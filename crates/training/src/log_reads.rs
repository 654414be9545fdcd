//! Reads of a job's logs and code, which run in the background so that an unreachable node or an
//! outage of history delays no pass.

use std::collections::HashMap;

use futures::StreamExt;
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use slipway_frameworks::Code;
use slipway_messages::internal::LogTail;
use slipway_reconcile::{Key, Meta, journal};
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::CodeState;
use slipway_runtime::pod_log::{self, Opened};
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::memory::{CodeFailure, Memory, OutputCheck};
use crate::observe::JobView;
use crate::plan::{Action, Edit, Target};
use crate::reconciler::JobReconciler;
use crate::redraws::{self, Speaker};
use crate::share::LARGEST_SHARE;
use crate::snapshots::Snapshot;
use crate::tail_reader::TailReader;
use crate::tails::{TailRequest, last_lines, last_time};

/// By the job's key, until a pass has taken what they found.
#[derive(Default)]
pub struct LogReads(Mutex<HashMap<Key, Vec<Read>>>);

/// Dropping it cancels the read.
struct Read {
    job_uid: String,
    purpose: Purpose,
    found: oneshot::Receiver<Found>,
}

#[derive(PartialEq)]
enum Purpose {
    /// The tails of the pod of this name, which must stay meanwhile.
    Tails(String),
    /// The rest of a log that is open, and so outlives its pod.
    LastWords,
    LastOutput,
    Redraws,
    Code,
}

enum Found {
    Tails(Vec<LogTail>),
    Opened(Box<TailReader>, Opened),
    OutputCheck(OutputCheck),
    Heard(Result<Timestamp, String>),
    Code(Result<CodeState, CodeFailure>),
}

impl LogReads {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Whether some of the job's log tails have not been handed to the reporter yet.
    pub fn has_tails(&self, key: &Key, job_uid: &str) -> bool {
        self.any(key, |read| {
            matches!(read.purpose, Purpose::Tails(_) | Purpose::LastWords)
                && read.job_uid == job_uid
        })
    }

    pub fn is_reading(&self, key: &Key, pod: &Meta) -> bool {
        self.any(key, |read| matches!(&read.purpose, Purpose::Tails(name) if *name == pod.name))
    }

    pub fn is_sending_code(&self, key: &Key) -> bool {
        self.any(key, |read| read.purpose == Purpose::Code)
    }

    /// Whether the action would delete a log that is being read, or repeat a read.
    pub fn must_delay(&self, key: &Key, action: &Action) -> bool {
        match action {
            Action::Edit(pod, Edit::RemoveFinalizer)
            | Action::Delete(Target::Pod | Target::PodByForce, pod) => self.is_reading(key, pod),
            Action::Delete(Target::Job, job) => self.has_tails(key, &job.uid),
            Action::ReadLastOutput(_) => self.any(key, |read| read.purpose == Purpose::LastOutput),
            Action::SendCode => self.is_sending_code(key),
            _ => false,
        }
    }

    fn any(&self, key: &Key, matches: impl Fn(&Read) -> bool) -> bool {
        self.0.lock().get(key).is_some_and(|reads| reads.iter().any(matches))
    }

    fn stop_listening(&self, key: &Key) {
        if let Some(reads) = self.0.lock().get_mut(key) {
            reads.retain(|read| read.purpose != Purpose::Redraws);
        }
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
        let mut by_pod = HashMap::<String, Vec<TailReader>>::new();
        for request in wanted {
            if request.succeeded && !self.engine.success_reads.take(Timestamp::now()) {
                continue;
            }
            let (pod, is_followed) = (request.log.pod.clone(), request.grace.is_some());
            let reader = TailReader::new(&self.engine, key, uid, request);
            if !is_followed {
                by_pod.entry(pod).or_default().push(reader);
                continue;
            }
            self.start_read(key, uid, Purpose::Tails(pod), async move {
                match reader.open().await {
                    Some(opened) => Found::Opened(Box::new(reader), opened),
                    None => Found::Tails(Vec::new()),
                }
            });
        }
        for (pod, readers) in by_pod {
            self.start_read(key, uid, Purpose::Tails(pod), async move {
                let tails = join_all(readers.into_iter().map(TailReader::read)).await;
                Found::Tails(tails.into_iter().flatten().collect())
            });
        }
    }

    pub fn read_last_output(&self, key: &Key, uid: &str, containers: Vec<(Meta, String)>) {
        let client = self.engine.driver.kube.client();
        let namespace = key.namespace.clone();
        self.start_read(key, uid, Purpose::LastOutput, async move {
            Found::OutputCheck(last_output(&client, &namespace, containers).await)
        });
    }

    pub fn listen(&self, key: &Key, uid: &str, speakers: Vec<Speaker>, recent: SignedDuration) {
        self.log_reads.stop_listening(key);
        let client = self.engine.driver.kube.client();
        let heard = redraws::next_output(client, key.namespace.clone(), speakers, recent);
        self.start_read(key, uid, Purpose::Redraws, async { Found::Heard(heard.await) });
    }

    pub fn send_code(&self, key: &Key, uid: &str, code: Code) {
        let (engine, jobs) = (self.engine.clone(), self.jobs.clone());
        let snapshot = Snapshot { engine, jobs, key: key.clone(), uid: uid.to_owned(), code };
        self.start_read(key, uid, Purpose::Code, async { Found::Code(snapshot.send().await) });
    }

    /// Hands log tails to the reporter, and all else to the job's next plan.
    pub fn take_finished_reads(&self, key: &Key, job: Option<&JobView>, memory: &mut Memory) {
        let is_running = job.and_then(JobView::record).is_some_and(|it| it.phase == Phase::Running);
        memory.listening_since.take_if(|_| !is_running);
        if memory.listening_since.is_none() {
            self.log_reads.stop_listening(key);
        }
        for (uid, found) in self.log_reads.take_ended(key) {
            match found {
                // If the job is gone, they are sent with its last report.
                Found::Tails(tails) => self.engine.driver.reporter.attach_logs(&uid, tails),
                Found::Opened(reader, opened) => {
                    let group = self.kind.group;
                    self.start_read(key, &uid, Purpose::LastWords, async move {
                        Found::Tails(Vec::from_iter(reader.follow(opened, group).await))
                    });
                }
                _ if job.is_none_or(|it| it.meta.uid != uid) => {}
                Found::OutputCheck(check) => memory.record_output(check),
                Found::Heard(heard) => memory.record_listening(heard, Timestamp::now()),
                Found::Code(result) => memory.code = Some(result),
            }
        }
    }

    fn start_read(
        &self,
        key: &Key,
        job_uid: &str,
        purpose: Purpose,
        read: impl Future<Output = Found> + Send + 'static,
    ) {
        let (mut sender, found) = oneshot::channel();
        let started = Read { job_uid: job_uid.to_owned(), purpose, found };
        self.log_reads.0.lock().entry(key.clone()).or_default().push(started);
        let jobs = self.jobs.clone();
        let key = key.clone();
        tokio::spawn(async move {
            tokio::select! {
                found = read => if sender.send(found).is_ok() {
                    jobs.enqueue(key);
                },
                () = sender.closed() => {}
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
