//! Backing up and restoring history, as the manual says to.

use slipway_tests::{Private, Shape, Signal, run};

use crate::history::{LIFE, assert_published, assert_recorded, run_job};
use crate::tools::tool;

#[tokio::test]
async fn a_dump_restores_into_a_working_system() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let (url, dump) = (&cluster.access.database_url, tempfile::NamedTempFile::new().unwrap());
    let file = dump.path().to_str().unwrap();
    let slipway = cluster.serve("all", &[]).await;
    let gone = run_job(&cluster, "gone").await;
    cluster.slipway(&["delete", "gone"]).await.success();
    let whole_life = [&LIFE[..], &["deleted"]].concat();
    assert_recorded(&cluster, &gone.uid, &whole_life).await;
    run(tool("pg_dump", &["--format=custom", "--file", file, url]).await, "").await.success();
    let later = run_job(&cluster, "after-the-dump").await;
    assert_recorded(&cluster, &later.uid, &LIFE).await;

    slipway.stop(Signal::TERM).await;
    run(tool("psql", &["-c", "CREATE DATABASE restored", url]).await, "").await.success();
    let restored = format!("{}/restored", url.rsplit_once('/').unwrap().0);
    let restore = ["--exit-on-error", "--no-owner", "--dbname", &restored, file];
    run(tool("pg_restore", &restore).await, "").await.success();
    // As after a rollback, when the database has a migration that only a newer version knows.
    let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) \
                 VALUES (9999, 'newer', true, '', 0)";
    run(tool("psql", &["-c", newer, &restored]).await, "").await.success();
    cluster.serve("all", &["--database-url", &restored]).await;

    assert_recorded(&cluster, &gone.uid, &whole_life).await;
    assert_recorded(&cluster, &later.uid, &LIFE).await;
    let new = run_job(&cluster, "new").await;
    let nats = async_nats::connect(&cluster.access.nats_url).await.unwrap();
    assert_published(&nats, &new.uid, &LIFE).await;
    assert_published(&nats, &later.uid, &LIFE).await;
}
