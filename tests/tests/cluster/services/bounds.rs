//! What history keeps of a job that sends more logs and progress than it has room for.

use jiff::Timestamp;
use slipway_messages::internal::{LogTail, Report};
use slipway_messages::progress::{MAX_POINTS, Progress};
use slipway_messages::rest::Log;
use slipway_tests::eventually;

use super::rig::{LIFE, Rig};

#[tokio::test]
async fn the_logs_that_matter_and_the_whole_course_of_progress_stay() {
    let rig = Rig::start().await;
    let (store, database) = rig.database().await;
    let job = rig.job("a", &LIFE[..2]);
    let uid = &job.object.uid;
    // Replica 0 leads, and replica 20 fails amid the successes.
    for index in (0..40).rev() {
        let (role, head, text) = ("Worker".into(), "first\n".into(), "last\n".into());
        let log = Log { role, index, head, text, ..Log::default() };
        let mut tail = LogTail::new("default", uid, index == 0, log);
        tail.succeeded = index != 20;
        rig.publish(&tail).await;
    }
    let point = |second: i64, loss: &str| Progress {
        time: Timestamp::from_second(second).unwrap(),
        metrics: [("loss".to_owned(), loss.to_owned())].into(),
        ..Progress::default()
    };
    let report = |version, point| Report { version, progress: Some(point), ..job.clone() };
    for second in 1..=700 {
        rig.publish(&report(second as u64 + 10, point(second, "1"))).await;
    }
    rig.publish(&report(800, point(700, "NaN"))).await;
    let series = eventually("the last report", async || {
        let series = store.progress(uid).await?;
        anyhow::ensure!(series.last() == Some(&point(700, "NaN")));
        Ok(series)
    })
    .await;
    assert_eq!((series.len(), &series[0]), (MAX_POINTS, &point(1, "1")));
    assert!(
        series.is_sorted_by(|a, b| (1..=3).contains(&(b.time.as_second() - a.time.as_second())))
    );
    let logs = store.logs(uid).await.unwrap();
    assert_eq!(Vec::from_iter(logs.iter().map(|log| log.index)), [0, 1, 2, 3, 4, 5, 6, 7, 8, 20]);
    assert_eq!((&*logs[9].head, &*logs[9].text), ("first\n", "last\n"));

    rig.drain_outbox(&database).await;
    assert!(store.erase(uid, "admin").await.unwrap());
    assert_eq!(store.progress(uid).await.unwrap(), []);
}
