//! The series of each job's reported progress.

use std::collections::BTreeMap;

use serde_json::json;
use slipway_messages::internal::Report;
use slipway_messages::progress::{MAX_POINTS, Progress, thin};

use crate::page::parse_row;
use crate::{Result, Store, Writer};

impl Writer<'_> {
    /// Adds the reports' progress, and thins each series that has grown too long.
    pub async fn add_progress(&mut self, reports: &[&Report]) -> Result<()> {
        let add = "
            INSERT INTO progress AS had (cluster, uid, micros, version, point)
            SELECT DISTINCT ON (uid, micros) $1, uid, micros, version, point
            FROM jsonb_to_recordset($2::jsonb) AS p(
                uid text, micros bigint, version bigint, point jsonb)
            ORDER BY uid, micros, version DESC
            ON CONFLICT (cluster, uid, micros) DO UPDATE
            SET version = excluded.version, point = excluded.point
            WHERE excluded.version > had.version";
        let series = "SELECT uid, array_agg(micros ORDER BY micros) FROM progress
                      WHERE cluster = $1 AND uid = ANY($2) GROUP BY uid";
        let remove = r#"
            DELETE FROM progress AS had
            USING jsonb_to_recordset($2::jsonb) AS p(uid text COLLATE "C", micros bigint)
            WHERE (had.cluster, had.uid, had.micros) = ($1, p.uid, p.micros)"#;

        let mut points = BTreeMap::<&str, Vec<_>>::new();
        for Report { object, version, progress, .. } in reports {
            let Some(point) = progress else { continue };
            let micros = point.time.as_microsecond();
            let row =
                json!({"uid": object.uid, "micros": micros, "version": version, "point": point});
            points.entry(&object.uid).or_default().push(row);
        }
        self.insert(add, &Vec::from_iter(points.values().flatten())).await?;
        let mut dropped = Vec::new();
        let uids = Vec::from_iter(points.into_keys());
        for (uid, mut times) in self.by_keys::<(String, Vec<i64>)>(series, &uids).await? {
            let times = thin(&mut times, MAX_POINTS).into_iter();
            dropped.extend(times.map(|micros| json!({"uid": uid, "micros": micros})));
        }
        self.insert(remove, &dropped).await
    }
}

impl Store {
    /// A job's series, oldest first.
    pub async fn progress(&self, uid: &str) -> Result<Vec<Progress>> {
        let query = sqlx::query_scalar::<_, String>(
            "SELECT point::text FROM progress WHERE cluster = $1 AND uid = $2 ORDER BY micros",
        );
        let rows = self.call(query.bind(&*self.cluster).bind(uid).fetch_all(&self.pool)).await?;
        Ok(rows.iter().filter_map(|row| parse_row(row)).collect())
    }
}
