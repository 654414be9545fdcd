//! Where the time went: on the job, in usage and in the totals.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use slipway_kinds::Kind;
use slipway_messages::internal::Report;
use slipway_messages::queues::Usage;
use slipway_messages::rest::{Job, Page};
use slipway_messages::stats::Stats;
use slipway_messages::time_split::{Loss, LostTime, TimeSplit};
use slipway_resources::lifecycle::EventName::{Created, Restarting, Running, Stalled, Succeeded};
use slipway_resources::lifecycle::Phase;
use slipway_store::{Filter, Visible};

use super::rig::Rig;

const CHARGE: &str = r#"
    INSERT INTO charges (cluster, id, pod, node, uid, number, namespace, namespace_uid, name,
                         api_version, kind, labels, resources, nanos, started_at, ended_at,
                         billed_until)
    SELECT cluster, uid || $2, 'pod', 'node', uid, 1, namespace, namespace_uid, name, api_version, kind,
           '{}', '{}', '{"cpu": 8e9, "nvidia.com/gpu": 2e9}', $2::timestamptz, $3::timestamptz, now()
    FROM jobs WHERE uid = $1"#;

fn told(losses: &[Loss]) -> String {
    Vec::from_iter(losses.iter().map(|it| format!("{} {:.1}", it.name, it.gpu_hours))).join(", ")
}

#[tokio::test]
async fn the_job_usage_and_the_totals_tell_one_story() {
    let rig = Rig::start().await;
    let (store, database) = rig.database().await;
    // Far enough back to cross midnight, and off the hour.
    let zero = Timestamp::from_second(Timestamp::now().as_second() - 40 * 3600).unwrap();
    let at = |hour: i64| zero + SignedDuration::from_hours(hour);
    let charge = async |job: &Report, from, to: Option<i64>| {
        let query = sqlx::query(CHARGE).bind(&job.object.uid).bind(at(from).to_string());
        query.bind(to.map(|to| at(to).to_string())).execute(&database).await.unwrap();
    };
    let timed = |name, life: &[(i64, _)]| {
        let mut job = rig.job(name, &Vec::from_iter(life.iter().map(|step| step.1)));
        for (step, &(hour, event)) in job.transitions.iter_mut().zip(life) {
            step.time = at(hour);
            step.phase = if event == Stalled { Phase::Running } else { step.phase };
        }
        Report { created_at: zero, started_at: Some(zero), ..job }
    };

    let life = [
        (0, Created),
        (2, Running),
        (5, Restarting),
        (9, Running),
        (20, Stalled),
        (22, Running),
        (30, Succeeded),
    ];
    let mut done = Report { stall_timeout_seconds: Some(3600.0), ..timed("done", &life) };
    let failure = json!({"category": "Hardware", "replica": "worker-0", "node": "gpu-7"});
    done.failures = serde_json::from_value(json!([{"transition": 3, "failure": failure}])).unwrap();
    done.finished_at = Some(at(30));
    // Its pod has no node for the first hour, is replaced in the restart, and lingers at the end.
    rig.store(&done).await;
    charge(&done, 1, Some(6)).await;
    charge(&done, 7, Some(31)).await;
    let starting = |name| Report { phase: Phase::Starting, ..timed(name, &[(0, Created)]) };
    let (stuck, unscheduled) = (starting("stuck"), starting("unscheduled"));
    rig.store(&stuck).await;
    rig.store(&unscheduled).await;
    charge(&stuck, 30, None).await;

    let job = async |job: &Report| rig.get::<Job>(&format!("jobs/{}", job.object.uid)).await;
    let [starting_seconds, running_seconds, restarting_seconds, stalled_seconds] =
        [2.0, 21.0, 4.0, 3.0].map(|hours| hours * 3600.0);
    let split =
        TimeSplit { starting_seconds, running_seconds, restarting_seconds, stalled_seconds };
    let served = job(&done).await;
    assert_eq!((served.time, served.run_seconds), (Some(split), Some(24.0 * 3600.0)));
    assert_eq!((job(&stuck).await.time.unwrap().starting_seconds / 3600.0).round(), 40.0);

    let usage = async |terms: &str| {
        let path = format!("usage?groupBy={terms}&period=day&from={zero}&to={}", at(35));
        let mut hours = BTreeMap::<String, f64>::new();
        for row in rig.get::<Page<Usage>>(&path).await.items {
            if row.resource == "nvidia.com/gpu" {
                *hours.entry(row.group.get("time").cloned().unwrap_or_default()).or_default() +=
                    row.hours;
            }
        }
        Vec::from_iter(hours.iter().map(|(part, hours)| format!("{part} {hours:.4}"))).join(",")
    };
    let parts = " 2.0000,restarting 6.0000,running 42.0000,stalled 6.0000,starting 12.0000";
    assert_eq!((&*usage("time,job").await, &*usage("job").await), (parts, " 68.0000"));

    // The figures are the same before and after the spans go into the totals.
    for _ in 0..2 {
        for period in ["hour", "day"] {
            let lost = rig.get::<Stats>(&format!("stats?period={period}&from={zero}")).await.lost;
            assert_eq!(told(&lost.by_cause), "Starting 22.0, Hardware 6.0, Stalled 6.0");
            assert_eq!(told(&lost.by_node), "gpu-7 6.0");
        }
        store.roll_up_losses(100).await.unwrap();
    }
    let total = "SELECT sum(gpu_seconds) / 3600 FROM loss_rollups WHERE period = 'day'";
    assert_eq!(sqlx::query_scalar::<_, f64>(total).fetch_one(&database).await.unwrap(), 14.0);
    let other_queue = rig.get::<Stats>(&format!("stats?queue=other&from={zero}")).await;
    assert_eq!(other_queue.lost, LostTime::default());
    let kind = Kind::of_work(&done.object.api_version, &done.object.kind);
    let visible = vec![Visible { kind, namespace_uid: Some("another".into()) }];
    let stranger = Filter { visible, ..Filter::default() };
    let seen = store.lost_time(&stranger, true, zero..at(50), 20).await.unwrap();
    assert_eq!(seen, LostTime::default());

    // An earlier release, after a rollback, ends the job and knows nothing of its clock.
    let end = "UPDATE jobs SET phase = 'Failed', sequence = sequence + 1 WHERE name = 'stuck'";
    sqlx::query(end).execute(&database).await.unwrap();
    assert_eq!(job(&stuck).await.time, None);
    let lost = rig.get::<Stats>(&format!("stats?from={zero}")).await.lost;
    assert_eq!(told(&lost.by_cause), "Hardware 6.0, Stalled 6.0, Starting 2.0");
}
