//! Searches by part of a name, against a plain scan of the table.

use sqlx::{AssertSqlSafe, PgPool};

use super::{Caller, each};
use crate::services::rig::Rig;

/// Enough jobs for each of the three ways to search: a first scan, a second one, and the index.
const JOBS: &str = r"
    INSERT INTO jobs (
        cluster, uid, namespace, namespace_uid, name, api_version, kind, phase, reason, message,
        labels, resources, details, pods, retries, created_at, finished_at, version, transition,
        sequence)
    SELECT 'default', md5(n::text), 'team-' || n % 2, 'team-' || n % 2,
           CASE WHEN n % 400 = 7 THEN 'X_%\'' &!Yolo-' WHEN n % 120 = 0 THEN 'whisper-'
                WHEN n > 2990 THEN 'sweep-' ELSE 'train-' END || n % 1500,
           'kubeflow.org/v1', 'PyTorchJob', (ARRAY['Failed', 'Running', 'Failed'])[1 + n % 3],
           'Reason' || n % 5, '', jsonb_build_object('size', (n % 7)::text), '{}', '{}',
           jsonb_build_object('desired', 0, 'active', 0, 'succeeded', 0, 'failed', 0), 0,
           date_trunc('day', now()) + n / 3 * interval '1s',
           CASE WHEN n % 3 <> 1 THEN date_trunc('day', now()) + n * 37 % 500 * interval '1s' END,
           1, 1, 1
    FROM generate_series(1, 3000) AS n";

#[tokio::test]
async fn any_text_pages_through_exactly_its_jobs_with_any_filter_and_sort() {
    let rig = Rig::start().await;
    let admin = Caller::administrator(&rig.cluster, &rig.server.url);
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    sqlx::raw_sql(JOBS).execute(&database).await.unwrap();
    sqlx::raw_sql("ANALYZE").execute(&database).await.unwrap();

    let sorts = [
        ("newest", "ORDER BY created_at DESC, uid DESC"),
        ("oldest", "ORDER BY created_at, uid"),
        ("name", "ORDER BY name, created_at, uid"),
        ("finished", "AND finished_at IS NOT NULL ORDER BY finished_at DESC, uid DESC"),
    ];
    let filters = [
        ("", "true"),
        ("namespace=team-1", "namespace = 'team-1'"),
        ("phase=Failed&reason=Reason0,Reason2", "phase = 'Failed' AND reason ~ '[02]'"),
        ("labelSelector=size in (0,1,2,3)", "labels->>'size' < '4'"),
    ];
    let check =
        async |text: &str, (sort, order): (&str, &str), (filter, test): (&str, &str), size| {
            let plain = format!(
                "SELECT uid FROM jobs WHERE strpos(lower(name), lower($1)) > 0 AND {test} {order}
             LIMIT 2 * {size}"
            );
            let wanted = sqlx::query_scalar::<_, String>(AssertSqlSafe(plain)).bind(text);
            let wanted = wanted.fetch_all(&database).await.unwrap();
            let encoded = String::from_iter(text.bytes().map(|byte| format!("%{byte:02x}")));
            let path = format!("jobs?search={encoded}&sort={sort}&{filter}&pageSize={size}");
            let first = admin.ok(&path).await;
            let mut found =
                Vec::from_iter(each(&first["items"], "/uid").into_iter().map(String::from));
            if let Some(token) = first["nextPageToken"].as_str() {
                let second = admin.ok(&format!("{path}&pageToken={token}")).await;
                found.extend(each(&second["items"], "/uid").into_iter().map(String::from));
            }
            assert_eq!(found, wanted, "{text}: {path}");
            found.len()
        };
    for (text, size) in [("RAIN-", 9), ("whisp", 12), ("sweep", 20), ("yOLO-", 3), ("y", 3)] {
        for (sort, filter) in sorts.into_iter().flat_map(|sort| filters.map(|it| (sort, it))) {
            let found = check(text, sort, filter, size).await;
            assert!(found > 0 || !filter.0.is_empty(), "{text}");
        }
    }
    for text in ["%", "_", r"\", "'", " &", r"x_%\' &!y", "olo-7", "-1499", "07"] {
        assert!(check(text, sorts[0], filters[0], 5).await > 0, "{text}");
    }
    for text in ["t_ain", "t%n", "NSteam-1", "é", ":*", "train-sweep", &"a".repeat(253)] {
        assert_eq!(check(text, sorts[0], filters[0], 5).await, 0, "{text}");
    }
    for text in ["%00", &"a".repeat(254)] {
        assert_eq!(admin.get(&format!("jobs?search={text}")).await.0, 400);
    }

    sqlx::raw_sql("DELETE FROM jobs WHERE name ~ 'Yolo'").execute(&database).await.unwrap();
    let left = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM job_names").fetch_one(&database);
    assert_eq!(left.await.unwrap(), 3000 - 8);
}
