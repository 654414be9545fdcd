//! The runs of builds, and the look-ups that lead from an image back to its origin.

use jiff::Timestamp;
use slipway_messages::lineage::{BuildRun, Predecessor};
use slipway_resources::bento::BuildReason;
use slipway_resources::lifecycle::Phase;

use crate::filter::push_time;
use crate::json::record_json;
use crate::page::{parse_record_leniently, parse_row};
use crate::{Filter, ImageRef, Record, Result, RowPage, Sql, Store, Writer};

impl Writer<'_> {
    /// Adds runs, each with its build's UID. One that history already has stays as it is.
    pub async fn add_build_runs(&mut self, runs: &[(&str, &BuildRun)]) -> Result<()> {
        let sql = "
            INSERT INTO build_runs (cluster, uid, ended_at, run, image_name, image_digest)
            SELECT $1, uid, (run->>'finishedAt')::timestamptz, run, name, digest
            FROM jsonb_to_recordset($2::jsonb) AS r(uid text, run jsonb, name text, digest text)
            ON CONFLICT DO NOTHING";
        let row = |(uid, run): &(&str, &BuildRun)| {
            let image = run.image.as_ref().filter(|_| run.phase == Phase::Succeeded);
            let ImageRef { name, digest } =
                image.and_then(|it| it.parse().ok()).unwrap_or_default();
            serde_json::json!({"uid": uid, "run": run, "name": name, "digest": digest})
        };
        self.insert(sql, &Vec::from_iter(runs.iter().map(row))).await
    }
}

impl Store {
    /// A build's runs that finished before `before`, newest first.
    pub async fn build_runs(
        &self,
        uid: &str,
        before: Option<Timestamp>,
        size: u32,
    ) -> Result<RowPage<BuildRun>> {
        let select = |sql: &mut Sql| {
            sql.push("SELECT run::text FROM build_runs WHERE cluster = ");
            sql.push_bind(&*self.cluster).push(" AND uid = ").push_bind(uid);
            if let Some(before) = before {
                push_time(sql.push(" AND ended_at < "), before);
            }
            sql.push(format_args!(" ORDER BY ended_at DESC LIMIT {}", size + 1));
        };
        self.page(size, select, parse_row).await
    }

    /// When a job first had pods. Its `started_at` is cleared by a suspension.
    pub async fn first_start(&self, uid: &str) -> Result<Option<Timestamp>> {
        let query = sqlx::query_scalar::<_, Option<String>>(
            "SELECT to_json(first_started_at)::text FROM jobs WHERE cluster = $1 AND uid = $2",
        );
        let row =
            self.call(query.bind(&*self.cluster).bind(uid).fetch_optional(&self.pool)).await?;
        Ok(row.flatten().and_then(|time| parse_row(&time)))
    }

    /// A build's latest successful run.
    pub async fn latest_image_run(&self, uid: &str) -> Result<Option<BuildRun>> {
        let query = sqlx::query_scalar::<_, String>(
            "SELECT run::text FROM build_runs
             WHERE cluster = $1 AND uid = $2 AND run->>'phase' = 'Succeeded'
             ORDER BY ended_at DESC LIMIT 1",
        );
        let row =
            self.call(query.bind(&*self.cluster).bind(uid).fetch_optional(&self.pool)).await?;
        Ok(row.and_then(|row| parse_row(&row)))
    }

    /// The run that made an image, of the builds that `jobs` selects. A tag stands for the digest
    /// that its latest run gave it. A run that built the image comes before one that found it in
    /// the registry, then one in the namespace with the UID `near`, then the earliest.
    pub async fn image_origin(
        &self,
        image: &ImageRef,
        jobs: &Filter,
        near: Option<&str>,
    ) -> Result<Option<(Record, BuildRun)>> {
        let order = |sql: &mut Sql| {
            sql.push("(namespace_uid = ").push_bind(near).push(") IS NOT true, ");
        };
        let mut digest = image.digest.clone();
        if digest.is_none() {
            let mut sql = self.runs_of(jobs);
            order(sql.push(" AND image_name = ").push_bind(&image.name).push(" ORDER BY "));
            sql.push("ended_at DESC");
            let Some((build, run)) = self.first_run(sql).await? else { return Ok(None) };
            digest = run.image.as_ref().and_then(|it| it.parse::<ImageRef>().ok()?.digest);
            if digest.is_none() || run.reason != BuildReason::Existing.to_string() {
                return Ok(Some((build, run)));
            }
        }
        let mut sql = self.runs_of(jobs);
        sql.push(" AND image_digest = ").push_bind(digest).push(" ORDER BY run->>'reason' = ");
        order(sql.push_bind(BuildReason::Existing.to_string()).push(", "));
        sql.push("ended_at");
        self.first_run(sql).await
    }

    /// The work that `after` names, if it was in the namespace of `of`. Tenants can write `after`,
    /// so the UID alone proves nothing.
    pub async fn predecessor(&self, of: &Record, after: &Predecessor) -> Result<Option<Record>> {
        let is_named = |found: &Record| {
            let is_neighbour =
                !of.namespace_uid.is_empty() && found.namespace_uid == of.namespace_uid;
            is_neighbour && found.job.kind == after.kind && found.job.name == after.name
        };
        Ok(self.record(&after.uid).await?.filter(is_named))
    }

    fn runs_of(&self, jobs: &Filter) -> Sql {
        let mut sql = Sql::new(concat!(
            "SELECT ",
            record_json!(),
            ", run::text FROM (SELECT * FROM build_runs JOIN jobs USING (cluster, uid)"
        ));
        jobs.push(&self.cluster, &mut sql);
        sql
    }

    /// Completes and runs a query that [`Self::runs_of`] began.
    async fn first_run(&self, mut sql: Sql) -> Result<Option<(Record, BuildRun)>> {
        let query = sql.push(", uid LIMIT 1) AS found").build_query_as::<(String, String)>();
        let row = self.call(query.persistent(false).fetch_optional(&self.pool)).await?;
        Ok(row.and_then(|(build, run)| parse_record_leniently(&build).zip(parse_row(&run))))
    }
}
