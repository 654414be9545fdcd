//! `slipway logs`.

mod lines;
mod reader;
mod stored;

use std::cell::Cell;
use std::collections::HashMap;
use std::pin::pin;

use anyhow::{anyhow, bail, ensure};
use futures::stream::{self, FuturesUnordered};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use slipway_client::{Job, Phase};
use slipway_kinds::Kind;
use tokio::sync::watch;

use self::reader::Reader;
use super::pods;
use crate::connection::{Cluster, Connection, status_code};
use crate::target::{self, LiveJob, Target};
use crate::{details, terminal};

/// Each followed pod holds a connection to its node.
const MAX_FOLLOWED: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME. For a job that is gone, history has the start and end of some logs
    #[arg(required_unless_present = "selector")]
    job: Option<Target>,
    /// Every job in the cluster with these labels, such as sweep=lr
    #[arg(short = 'l', long, conflicts_with = "job", value_parser = target::parse_selector)]
    selector: Option<String>,
    /// Wait for pods to start, and keep printing across restarts until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only one role, such as worker, or one replica, such as worker-1 [default: all]
    #[arg(long, value_parser = |text: &str| Ok::<_, String>(text.to_lowercase()))]
    replica: Option<String>,
    /// Only this attempt of each replica, counted from 1, from the Slipway server
    #[arg(long, conflicts_with = "follow", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// The container to read [default: the main one]
    #[arg(short, long)]
    container: Option<String>,
    /// Start with each pod's last lines only
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let cluster = args.connection.cluster().await?;
    let Some(target) = &args.job else {
        return print_selected(args, &cluster, args.selector.as_deref().unwrap_or_default()).await;
    };
    let Some(job) = target.find(&cluster).await? else {
        let job = target.find_in_history(&cluster).await?.job;
        ensure!(stored::print(args, &job).await?, stored::not_stored_message(&job));
        return Ok(());
    };
    let followed = Cell::default();
    let logs = Logs::new(args, &cluster, &job, &followed);
    logs.print().await?.map_err(|NoLogs(why)| anyhow!(why))
}

/// A job that has no logs does not keep the others' from being printed.
async fn print_selected(args: &Args, cluster: &Cluster, selector: &str) -> anyhow::Result<()> {
    let jobs = target::select(cluster, selector).await?;
    let followed = &Cell::default();
    let prints = jobs.iter().map(async |job| Logs::new(args, cluster, job, followed).print().await);
    let at_once = if args.follow { jobs.len() } else { 1 };
    let mut outcomes = pin!(stream::iter(prints).buffer_unordered(at_once));
    let mut printed = false;
    while let Some(outcome) = outcomes.try_next().await? {
        match outcome {
            Ok(()) => printed = true,
            Err(NoLogs(why)) => terminal::note(&why),
        }
    }
    ensure!(printed, "no job that matches {selector} has such a log");
    Ok(())
}

impl Args {
    /// What starts each line of a replica's log. `is_alone` if no other of its job is printed.
    fn prefix(&self, job: &str, replica: &str, is_alone: bool) -> String {
        match self.selector {
            Some(_) => format!("[{job}/{replica}] "),
            None if is_alone => String::new(),
            None => format!("[{replica}] "),
        }
    }
}

/// Why a job had nothing to print.
struct NoLogs(String);

struct Logs<'a> {
    args: &'a Args,
    cluster: &'a Cluster,
    job: &'a LiveJob,
    name: String,
    /// How many pods the command follows, of all its jobs.
    followed: &'a Cell<usize>,
}

impl<'a> Logs<'a> {
    fn new(
        args: &'a Args,
        cluster: &'a Cluster,
        job: &'a LiveJob,
        followed: &'a Cell<usize>,
    ) -> Self {
        Self { args, cluster, job, name: job.details().job.name, followed }
    }

    async fn print(&self) -> anyhow::Result<Result<(), NoLogs>> {
        let (args, job) = (self.args, self.job.details().job);
        if args.attempt.is_some() {
            let printed = stored::print(args, &job).await?;
            return Ok(printed.then_some(()).ok_or(NoLogs(stored::not_stored_message(&job))));
        }
        let pods = pods::list(self.cluster, self.job).await?;
        let mut printed = false;
        if args.follow && !job.phase.is_finished() {
            if let Some(message) = self.no_such_replica(&pods) {
                terminal::note(&format!("{message}; waiting for one"));
            }
            printed = self.follow().await?;
        } else {
            for pod in &pods {
                if let Some(mut reader) = self.reader(pod) {
                    printed |= reader.read_once(pod).await?;
                }
            }
        }
        // The pods may have been cleaned up. If history has no logs either, the missing pods are
        // the error.
        if printed || stored::print(args, &job).await.unwrap_or(false) {
            return Ok(Ok(()));
        }
        Ok(Err(NoLogs(self.explain_no_logs().await?)))
    }

    /// A reader for the pod, if it is one of those asked for.
    fn reader(&self, pod: &Pod) -> Option<Reader<'a>> {
        let (role, replica) = pods::replica(pod, self.job)?;
        let is_alone = match &self.args.replica {
            Some(wanted) if *wanted == replica => true,
            Some(wanted) if *wanted != role => return None,
            _ => false,
        };
        let prefix = self.args.prefix(&self.name, &replica, is_alone);
        let api = kube::Api::namespaced(self.cluster.client.clone(), &pod.namespace()?);
        Some(Reader::new(self.args, self.cluster, api, prefix))
    }

    /// Follows every pod until the job ends, and returns whether any had a log.
    async fn follow(&self) -> anyhow::Result<bool> {
        let config = watcher::Config::default().labels(&pods::selector(self.job));
        let pods = watcher(pods::api(self.cluster, self.job), config).default_backoff();
        let mut pods = pin!(pods.touched_objects());
        let mut ended = pin!(self.until_the_job_ends());
        // By name, so that one reader goes on from a pod to its replacement.
        let mut followed = HashMap::<String, watch::Sender<Pod>>::new();
        let mut readers = FuturesUnordered::new();
        let mut start = |pod: Pod| -> anyhow::Result<Option<_>> {
            if let Some(updates) =
                followed.get(&pod.name_any()).filter(|_| pods::belongs_to(&pod, self.job))
            {
                updates.send_replace(pod);
                return Ok(None);
            }
            let Some(reader) = self.reader(&pod) else { return Ok(None) };
            if self.followed.replace(self.followed.get() + 1) == MAX_FOLLOWED {
                bail!("cannot follow more than {MAX_FOLLOWED} pods; choose some with --replica");
            }
            let updates = followed.entry(pod.name_any()).or_insert(watch::Sender::new(pod));
            Ok(Some(reader.follow(updates.subscribe())))
        };
        let mut printed = false;
        loop {
            tokio::select! {
                ended = &mut ended => break ended?,
                Some(read) = readers.next() => printed |= read?,
                Some(pod) = pods.next() => match pod {
                    Ok(pod) => readers.extend(start(pod.object)?),
                    Err(watcher::Error::WatchStartFailed(error)) if status_code(&error) == Some(403) => {
                        return Err(self.cluster.explain(error));
                    }
                    // The job's watch reports an outage, and this one resumes after it.
                    Err(_) => {}
                },
            }
        }
        // The pods' watch may be behind the job's.
        for pod in pods::list(self.cluster, self.job).await? {
            readers.extend(start(pod)?);
        }
        self.followed.set(self.followed.get() - followed.len());
        drop(followed);
        while let Some(read) = readers.next().await {
            printed |= read?;
        }
        Ok(printed)
    }

    /// Returns when the job ends. While the job is not running there are no logs, so it prints the
    /// reason.
    async fn until_the_job_ends(&self) -> anyhow::Result<()> {
        let mut versions = self.job.watch(self.cluster);
        let mut last_note = String::new();
        while let Some(version) = versions.try_next().await? {
            let job = version.map(|object| self.job.kind.details(&object, Timestamp::now()).job);
            let note = match job {
                Ok(job) if job.phase.is_finished() => break,
                Ok(job) if job.phase == Phase::Running => continue,
                Ok(Job { name, phase, reason, message, .. }) => {
                    format!("{name}: {}", details::headline(phase, &reason, &message))
                }
                Err(error) => format!("warning: still trying; {error}"),
            };
            if note != last_note {
                terminal::note(&note);
                last_note = note;
            }
        }
        Ok(())
    }

    fn no_such_replica(&self, pods: &[Pod]) -> Option<String> {
        pods::no_such_replica(pods, self.job, self.args.replica.as_ref()?)
    }

    async fn explain_no_logs(&self) -> anyhow::Result<String> {
        let job = self.job;
        let pods = pods::list(self.cluster, job).await?;
        if let Some(message) = self.no_such_replica(&pods) {
            return Ok(message);
        }
        let is_finished = job.details().job.phase.is_finished();
        Ok(if job.kind == Kind::BentoRequest && is_finished {
            format!("{job} needed no pod, or its pod is gone; `slipway describe` has the outcome")
        } else if job.kind == Kind::BentoRequest && pods.is_empty() {
            format!(
                "{job} has no pod in its namespace: it needs none yet, or builds run in a namespace \
                 of their own; `slipway describe` says how it stands"
            )
        } else if self.args.follow || is_finished {
            format!(
                "{job} has no pod with a log left; `slipway describe` has each attempt's outcome"
            )
        } else {
            format!(
                "no pod of {job} has started; -f waits for them, and `slipway describe` says why"
            )
        })
    }
}
