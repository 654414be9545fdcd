//! Leader election on a Lease.
//!
//! Every write carries a `resourceVersion`, so two contenders cannot both win. Clocks are never
//! compared between machines: a contender counts from when it saw the Lease change, and the holder
//! counts a shorter time from before it sent that change.

mod record;
mod term;

use std::{pin::pin, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::PostParams;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Backoff, Gauges};
use record::Observation;
pub use term::Term;

const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
}

impl Election {
    pub fn new(api: Api<Lease>, name: &str, duration: Duration) -> Self {
        // The pod's name makes the holder's identity recognizable.
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "slipway".to_owned());
        let identity = format!("{host}_{}_{:08x}", std::process::id(), fastrand::u32(..));
        Self { api, name: name.to_owned(), identity, duration }
    }

    pub async fn run<F: Future<Output = anyhow::Result<()>>>(
        self,
        shutdown: &CancellationToken,
        leaders: &Gauges,
        mut work: impl FnMut(Term) -> F,
    ) -> anyhow::Result<()> {
        let leading = leaders.get_or_create(&[("lease", self.name.clone())]).clone();
        let outcome = loop {
            let Some((lease, sent)) = shutdown.run_until_cancelled(self.acquire()).await else {
                break Ok(());
            };
            let term = Term::new(record::epoch(&lease), self.safe_until(sent));
            tracing::info!(lease = self.name, epoch = term.epoch(), "leading");
            leading.set(1);
            // Renewals run in a separate task, so that busy work cannot delay them.
            let renewals = tokio::spawn(self.clone().keep_renewing(lease, sent, term.clone()));
            let _renewals = AbortOnDropHandle::new(renewals);
            let ended = shutdown.run_until_cancelled(term.run_while_held(work(term.clone()))).await;
            leading.set(0);
            match ended {
                None => break Ok(()),
                Some(Some(outcome)) => break outcome,
                Some(None) => tracing::warn!(lease = self.name, "lost the Lease; work is stopped"),
            }
        };
        if !matches!(timeout(RELEASE_TIMEOUT, self.release()).await, Ok(Ok(()))) {
            tracing::warn!(lease = self.name, "could not release the Lease; it will expire");
        }
        outcome
    }

    /// The holder stops a fifth of the duration before anyone else may start.
    fn safe_until(&self, renewal_sent: Instant) -> Instant {
        renewal_sent + self.duration * 4 / 5
    }

    /// Waits for the Lease and takes it. Returns it with the time at which the claim was sent.
    async fn acquire(&self) -> (Lease, Instant) {
        let mut changes = pin!(watch_object(self.api.clone(), &self.name).default_backoff());
        let mut observation = Observation::new(Instant::now());
        let mut backoff = Backoff::default();
        loop {
            let observed = tokio::select! {
                Some(change) = changes.next() => change.map_err(anyhow::Error::from),
                () = sleep_until(observation.free_at()) => {
                    let sent = Instant::now();
                    match timeout(self.duration / 2, self.claim(&mut observation)).await {
                        Ok(Ok(Some(lease))) => return (lease, sent),
                        Ok(Ok(None)) => continue,
                        Ok(Err(error)) => Err(error.into()),
                        Err(late) => Err(late.into()),
                    }
                }
            };
            match observed {
                Ok(lease) => observation.observe(lease.as_ref(), &self.identity, Instant::now()),
                Err(error) => {
                    tracing::warn!(
                        lease = self.name,
                        error = format!("{error:#}"),
                        "cannot contend for the Lease; check that the Kubernetes API is reachable \
                         and that --lease-namespace exists and lets us write Leases"
                    );
                    backoff.wait().await;
                }
            }
        }
    }

    /// Takes the Lease if a fresh read shows it free. `None` means that another holds it.
    async fn claim(&self, observation: &mut Observation) -> kube::Result<Option<Lease>> {
        let current = self.api.get_opt(&self.name).await?;
        let now = Instant::now();
        observation.observe(current.as_ref(), &self.identity, now);
        if observation.free_at() > now {
            return Ok(None);
        }
        let exists = current.is_some();
        let mut lease = current.unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        record::claim(&mut lease, &self.identity, self.duration, observation.next_epoch());
        let written = if exists {
            self.write(&lease).await
        } else {
            self.api.create(&PostParams::default(), &lease).await
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
            written => written.map(Some),
        }
    }

    /// Renews until the Lease turns out to be someone else's. One request per renewal.
    async fn keep_renewing(self, mut lease: Lease, mut renewed: Instant, term: Term) {
        let mut backoff = Backoff::new(self.duration / 60, self.duration / 10);
        loop {
            sleep_until(renewed + self.duration / 3).await;
            let sent = Instant::now();
            let attempt = timeout(self.duration / 3, self.renew(lease.clone())).await;
            match attempt.map_err(anyhow::Error::from).and_then(|answer| Ok(answer?)) {
                Ok(Some(written)) => {
                    lease = written;
                    renewed = sent;
                    term.extend(self.safe_until(sent));
                    backoff.reset();
                }
                Ok(None) => return term.end(),
                Err(error) => {
                    let error = format!("{error:#}");
                    tracing::warn!(lease = self.name, error, "cannot renew the Lease");
                    backoff.wait().await;
                }
            }
        }
    }

    async fn renew(&self, lease: Lease) -> kube::Result<Option<Lease>> {
        match self.write(&record::renewed(lease)).await {
            // After a lost response, or another client's edit to a label, we still hold the Lease.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {
                let Some(lease) = self.read_if_ours().await? else { return Ok(None) };
                self.write(&record::renewed(lease)).await.map(Some)
            }
            written => written.map(Some),
        }
    }

    async fn release(&self) -> kube::Result<()> {
        while let Some(lease) = self.read_if_ours().await? {
            match self.write(&record::released(lease)).await {
                // Our last renewal was still in flight.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                written => return written.map(drop),
            }
        }
        Ok(())
    }

    async fn read_if_ours(&self) -> kube::Result<Option<Lease>> {
        let lease = self.api.get_opt(&self.name).await?;
        Ok(lease.filter(|lease| record::holder(lease) == Some(&self.identity)))
    }

    async fn write(&self, lease: &Lease) -> kube::Result<Lease> {
        self.api.replace(&self.name, &PostParams::default(), lease).await
    }
}
