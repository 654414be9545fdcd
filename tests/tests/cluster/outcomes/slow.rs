//! A real bug is still a failure, after any number of faults that were not.

use slipway_client::{CauseCategory, Phase};
use slipway_tests::eventually;

use super::ddp::{Training, three_nodes};

#[tokio::test]
async fn a_bug_after_every_fault_of_a_node_fails_the_job_and_is_its_cause() {
    let cluster = three_nodes().await;
    let mut run = Training::start(&cluster, "run").await;
    run.survives_every_fault_of_a_node().await;
    std::fs::write(run.folder.join("bug"), "").unwrap();
    run.allow(60);
    assert_eq!(run.job.reaches(Phase::Failed).await.reason, "ReplicaFailed");

    eventually("the rank that raised to be the cause", async || {
        let job =
            cluster.server().job(&run.job.uid).await?.filter(|job| job.phase == Phase::Failed);
        let cause = job.and_then(|job| job.cause);
        let named = cause.as_ref().and_then(|it| Some((it.category, it.attempt.as_ref()?)));
        let named = named.map(|(category, attempt)| (category, &*attempt.pod, attempt.number));
        anyhow::ensure!(named == Some((CauseCategory::Program, "run-worker-0", 5)), "{cause:#?}");
        Ok(())
    })
    .await;
    let described = cluster.slipway(&["describe", "run"]).await.success();
    assert!(described.contains("loss is NaN"), "{described}");
}
