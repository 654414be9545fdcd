//! Run time is the time that the work ran, wherever it is read.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_store::{Settings, Store};
use slipway_tests::{Cluster, JobManifest, Private, Shape, eventually};
use sqlx::PgPool;

#[tokio::test]
async fn it_stands_still_while_a_job_cannot_be_scheduled_or_is_suspended() {
    let cluster = Cluster::shared().await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let stuck = JobManifest::workers("stuck", 1, "Never", "true")
        .pod("Worker", |pod| pod["nodeSelector"] = json!({"pool": "none"}));
    let stuck = stuck.create(&cluster).await;
    let job = JobManifest::workers("paused", 1, "Never", "sleep 900").create(&cluster).await;
    eventually("the run time to grow", async || {
        let past = cluster.server().job(&job.uid).await?;
        ensure!(past.as_ref().is_some_and(|it| it.run_seconds > Some(2.0)), "{past:?}");
        Ok(())
    })
    .await;
    cluster.slipway(&["suspend", "paused"]).await.success();
    let steps = job.reaches(Phase::Suspended).await.transitions;
    let ran = steps[2].time.duration_since(steps[1].time).as_secs_f64();

    for (job, wanted, phase) in [(&job, ran, Phase::Suspended), (&stuck, 0.0, Phase::Starting)] {
        let served = eventually("history to catch up", async || {
            let past = cluster.server().job(&job.uid).await?.unwrap_or_default();
            ensure!(past.phase == phase, "{past:?}");
            Ok(past)
        })
        .await;
        let time = served.time.unwrap();
        assert!((time.running_seconds - wanted).abs() < 0.001, "{time:?}");
        assert!(phase != Phase::Starting || time.starting_seconds > 2.0, "{time:?}");
        let served = served.run_seconds;
        let query = sqlx::query_scalar("SELECT run_seconds FROM slipway_jobs WHERE uid = $1");
        let viewed: Option<f64> = query.bind(&job.uid).fetch_one(&database).await.unwrap();
        let described = cluster.slipway(&["describe", &job.name, "-o=json"]).await.success();
        let described = serde_json::from_str::<Value>(&described).unwrap();
        for seconds in [served, viewed, described["job"]["runSeconds"].as_f64()] {
            assert!((seconds.unwrap() - wanted).abs() < 0.001, "{seconds:?} is not {wanted}");
        }
        for command in ["list", "history"] {
            let table = cluster.slipway(&[command]).await.success();
            let row = table.lines().find(|row| row.starts_with(&job.name)).unwrap();
            let shown = row.split_whitespace().nth_back(1).unwrap();
            assert_eq!(shown, format!("{}s", wanted as u64), "{table}");
        }
    }
}

/// Stores a job as the release with three migrations did. Its steps are seconds and phases.
const STORE_OLD_JOB: &str = "
    WITH steps AS (
        SELECT timestamptz '2026-01-01Z' + (step->>0)::int * interval '1s' AS at, step->>1 AS phase, n
        FROM jsonb_array_elements($2) WITH ORDINALITY AS s(step, n)
    ), events AS (
        INSERT INTO events (cluster, id, subject, payload, uid, sequence)
        SELECT 'default', $1 || n, '',
               json_build_object('time', at, 'data', json_build_object('phase', phase)), $1, n
        FROM steps
    )
    INSERT INTO jobs (cluster, uid, namespace, namespace_uid, name, api_version, kind, phase, reason,
                      message, labels, resources, details, pods, retries, created_at,
                      first_started_at, finished_at, version, transition, sequence)
    SELECT 'default', $1, 'a', 'a', $1, 'kubeflow.org/v1', 'JAXJob', phase, '', '', '{}', '{}', '{}',
           '{}', 0, '2026-01-01Z', '2026-01-01Z', CASE WHEN phase = 'Succeeded' THEN at END, 1, n, n
    FROM steps ORDER BY n DESC LIMIT 1";

#[tokio::test]
async fn an_upgrade_works_it_out_for_the_jobs_that_are_stored() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    sqlx::migrate!("../migrations").run_to(3, &database).await.unwrap();
    let store_old = async |name: &str, steps: Value| {
        sqlx::query(STORE_OLD_JOB).bind(name).bind(steps).execute(&database).await.unwrap();
    };
    let paused = [json!([10, "Running"]), json!([40, "Suspended"]), json!([700, "Running"])];
    store_old("paused", json!(paused[..2])).await;
    store_old("running", json!(paused)).await;
    store_old("done", json!([&paused[..], &[json!([770, "Succeeded"])]].concat())).await;
    store_old("stuck", json!([[0, "Starting"]])).await;
    let ask = async |sql| sqlx::query_scalar::<_, f64>(sql).fetch_all(&database).await.unwrap();
    let median = "SELECT slipway_percentile(runs, 0.5) FROM slipway_stats WHERE period = 'day'";
    assert!(ask(median).await[0] > 700.0);

    let database_url = cluster.access.database_url.parse().unwrap();
    Store::open(&Settings { database_url }, "default").unwrap().migrate().await.unwrap();
    let all = "SELECT run_seconds FROM slipway_jobs WHERE name <> 'running' ORDER BY name";
    assert_eq!(ask(all).await, [100.0, 30.0, 0.0]);
    assert!((90.0..110.0).contains(&ask(median).await[0]));
    let counted =
        "SELECT sum(n)::float8 FROM slipway_stats, unnest(runs) AS n WHERE period = 'day'";
    assert_eq!(ask(counted).await, [1.0]);

    // The earlier release goes on writing during the upgrade.
    let end = "UPDATE jobs SET phase = 'Failed', finished_at = created_at + interval '705s'
               WHERE name = 'running'";
    sqlx::query(end).execute(&database).await.unwrap();
    store_old("late", json!([[10, "Running"], [50, "Succeeded"]])).await;
    let written =
        "SELECT run_seconds FROM slipway_jobs WHERE name IN ('running', 'late') ORDER BY name";
    assert_eq!((ask(written).await, ask(counted).await), (vec![50.0, 35.0], vec![3.0]));
}
