//! Prints the log of one replica, across restarts, replacements and broken connections.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use futures::{AsyncBufReadExt, AsyncReadExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Args;
use super::lines::{Cursor, plain_lines, split_time};
use crate::connection::{Cluster, status_code};
use crate::jobs::pods;
use crate::terminal;

/// A longer line is printed in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// The delay before a stream that ended is opened again, unless the pod changes first.
const RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// How long a stream may stay open after the job's end. Clean-up may take the pod at any moment.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Reader<'a> {
    args: &'a Args,
    cluster: &'a Cluster,
    api: Api<Pod>,
    prefix: String,
    cursor: Cursor,
    /// The run whose log was last opened.
    last_run: Option<ContainerRun>,
}

#[derive(Clone, PartialEq)]
struct ContainerRun {
    pod_uid: Option<String>,
    restart_count: i32,
}

impl<'a> Reader<'a> {
    pub fn new(args: &'a Args, cluster: &'a Cluster, api: Api<Pod>, prefix: String) -> Self {
        Self { args, cluster, api, prefix, cursor: Cursor::default(), last_run: None }
    }

    /// Prints what is new in the log, and returns whether the container has had a log.
    pub async fn read_once(&mut self, pod: &Pod) -> Result<bool> {
        if let Some(error) = self.read(pod, false).await? {
            terminal::note(&format!("warning: cannot read the log of {}: {error}", pod.name_any()));
        }
        Ok(self.last_run.is_some())
    }

    /// Prints until `updates` is closed, and returns whether the container has had a log.
    pub async fn follow(mut self, mut updates: watch::Receiver<Pod>) -> Result<bool> {
        let mut closing = updates.clone();
        let closed = async {
            while closing.changed().await.is_ok() {}
            sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            followed = self.follow_while_open(&mut updates) => followed?,
            () = closed => {}
        }
        let pod = updates.borrow().clone();
        self.read_once(&pod).await
    }

    async fn follow_while_open(&mut self, updates: &mut watch::Receiver<Pod>) -> Result<()> {
        let mut warned = false;
        loop {
            let pod = updates.borrow_and_update().clone();
            let error = self.read(&pod, true).await?;
            if let Some(error) = error.as_ref().filter(|_| !warned) {
                let name = pod.name_any();
                terminal::note(&format!("warning: still trying the log of {name}: {error}"));
            }
            warned = error.is_some();
            let state =
                pods::container_status(&pod, self.container(&pod)).and_then(|it| it.state.as_ref());
            let may_grow = warned || state.is_some_and(|state| state.running.is_some());
            let delay = if may_grow { RECONNECT_DELAY } else { Duration::MAX };
            if let Ok(Err(_closed)) = timeout(delay, updates.changed()).await {
                return Ok(());
            }
        }
    }

    fn container<'p>(&self, pod: &'p Pod) -> &'p str
    where
        'a: 'p,
    {
        self.args.container.as_deref().unwrap_or_else(|| pods::main_container(pod))
    }

    /// Reads the container's present run, if it has started. A retryable error is `Ok(Some(_))`.
    async fn read(&mut self, pod: &Pod, follow: bool) -> Result<Option<Error>> {
        let container = self.container(pod);
        pods::check_container(pod, container)?;
        let Some(status) = pods::container_status(pod, container) else { return Ok(None) };
        let mut states = status.state.iter().chain(&status.last_state);
        if !states.any(|state| state.running.is_some() || state.terminated.is_some()) {
            return Ok(None);
        }
        let run = ContainerRun { pod_uid: pod.uid(), restart_count: status.restart_count };
        if let Some(last) = self.last_run.replace(run.clone()).filter(|last| *last != run) {
            if last.pod_uid == run.pod_uid {
                // The run before may have been too short to be seen. Its log may be gone already.
                self.copy(pod, LogParams { previous: true, ..LogParams::default() }).await?;
            }
            terminal::note(&format!("pod {} started again", pod.name_any()));
        }
        self.copy(pod, LogParams { follow, ..LogParams::default() }).await
    }

    async fn copy(&mut self, pod: &Pod, params: LogParams) -> Result<Option<Error>> {
        let since_time = self.cursor.resume();
        let params = LogParams {
            container: Some(self.container(pod).to_owned()),
            tail_lines: self.args.tail.filter(|_| since_time.is_none()).map(i64::from),
            since_time,
            timestamps: true,
            ..params
        };
        let mut stream = match self.api.log_stream(&pod.name_any(), &params).await {
            Ok(stream) => pin!(stream),
            Err(error) => match status_code(&error) {
                Some(401 | 403) => return Err(self.cluster.explain(error)),
                // The pod is gone, or its replacement has not started.
                Some(400 | 404) => return Ok(None),
                _ => return Ok(Some(self.cluster.explain(error))),
            },
        };
        let mut bytes = Vec::new();
        let mut shown = false;
        loop {
            let continues = bytes.last().is_some_and(|last| *last != b'\n');
            bytes.clear();
            match (&mut stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).await {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(error) => return Ok(Some(error.into())),
            }
            let line = String::from_utf8_lossy(&bytes);
            let mut text = &*line;
            if !continues {
                // The kubelet writes its own errors in place of the log, without a timestamp.
                let Some((time, rest)) = split_time(text) else {
                    return Ok(Some(anyhow!("{}", text.trim_end())));
                };
                shown = self.cursor.advance(time);
                text = if self.args.timestamps { text } else { rest };
            }
            for line in plain_lines(text).iter().filter(|_| shown) {
                terminal::print(&format!("{}{line}", self.prefix))?;
            }
        }
    }
}
