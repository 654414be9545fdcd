//! Leader election against a real API server.

use std::sync::mpsc;

use anyhow::ensure;
use slipway_runtime::{Context, Term};
use slipway_tests::{Cluster, Private, Shape, eventually, soon};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinHandle;

use super::rig::context;

/// A process that leads whenever it can, and reports each term.
struct Contender {
    context: Context,
    terms: UnboundedReceiver<Term>,
    task: JoinHandle<anyhow::Result<()>>,
}

async fn leasing(cluster: &Cluster, seconds: &str) -> Context {
    let context = context(cluster, &["--lease-seconds", seconds]).await;
    context.set_kube(cluster.client.clone()).unwrap();
    context
}

impl Contender {
    async fn start(cluster: &Cluster, seconds: &str) -> Self {
        let context = leasing(cluster, seconds).await;
        let (began, terms) = unbounded_channel();
        let work = move |term| {
            began.send(term).unwrap();
            std::future::pending()
        };
        let leader = context.clone();
        let task = tokio::spawn(async move { leader.lead("work", work).await });
        Self { context, terms, task }
    }

    async fn next_term(&mut self) -> Term {
        eventually("a term to begin", async || Ok(self.terms.recv().await.unwrap())).await
    }
}

#[tokio::test]
async fn a_clean_stop_hands_over_without_waiting_for_expiry() {
    let cluster = Private::start(Shape::ApiOnly).await;
    // Longer than the test may take, so only a release can explain the handover.
    let mut first = Contender::start(&cluster, "3600").await;
    let earlier = first.next_term().await;
    let mut second = Contender::start(&cluster, "3600").await;

    first.context.shutdown().cancel();
    let later = second.next_term().await;
    assert!(!earlier.is_held() && later.is_held());
    assert_eq!((earlier.epoch(), later.epoch()), (1, 2));
    first.task.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_leader_keeps_the_lease_until_it_dies() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let mut first = Contender::start(&cluster, "9").await;
    let earlier = first.next_term().await;
    let mut second = Contender::start(&cluster, "9").await;
    // An edit makes the holder's next renewal conflict.
    cluster.kubectl(&["label", "lease/work", "edited=yes"]).await.success();
    let mut renewals = std::collections::HashSet::new();
    eventually("more renewals than fit in one duration", async || {
        renewals.insert(cluster.get("lease/work").await?["spec"]["renewTime"].to_string());
        ensure!(renewals.len() > 4);
        Ok(())
    })
    .await;
    assert!(earlier.is_held() && second.terms.is_empty());

    first.task.abort();
    assert!(second.next_term().await.epoch() > earlier.epoch());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_leader_does_no_more_work_and_contends_again() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let context = leasing(&cluster, "3").await;
    let (resume, paused) = mpsc::channel();
    let (steps, mut seen) = unbounded_channel();
    // Blocking the only thread of a runtime stops its timers and renewals, as SIGSTOP would.
    let sleeper = std::thread::spawn(move || {
        let (steps, paused) = (&steps, &paused);
        let mut first = true;
        let work = |term: Term| {
            let pauses = std::mem::take(&mut first);
            async move {
                steps.send(("began", term.epoch()))?;
                if pauses {
                    paused.recv()?;
                    tokio::task::yield_now().await;
                    steps.send(("worked after the pause", term.epoch()))?;
                }
                Ok(())
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(context.lead("work", work))
    });
    let (_, before) = soon("a term", seen.recv()).await.unwrap();

    let mut rival = Contender::start(&cluster, "3").await;
    let between = rival.next_term().await.epoch();
    resume.send(()).unwrap();
    rival.context.shutdown().cancel();
    let (step, after) = soon("a term", seen.recv()).await.unwrap();
    assert_eq!(step, "began");
    assert!(before < between && between < after, "epochs {before}, {between}, {after}");
    sleeper.join().unwrap().unwrap();
}
