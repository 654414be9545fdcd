//! Writing history and its events in one transaction.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_messages::Message;
use slipway_messages::clock::Clock;
use slipway_messages::event::Event;
use slipway_messages::internal::{Inventory, Manifest, Scope};
use slipway_messages::output::MayHoldOutput;
use slipway_messages::rest::Job;
use slipway_messages::run_time::RunTime;
use slipway_resources::lifecycle::Attempt;
use sqlx::{Postgres, Transaction};

use crate::filter::push_kind;
use crate::json::{self, record_json};
use crate::page::parse_row;
use crate::{Error, Result, Sql, Store};

/// Manifests are unpacked this many at a time, since each may be megabytes long.
const MANIFESTS_PER_STATEMENT: usize = 16;

/// A job, with the state needed to apply its next report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub job: Job,
    pub namespace_uid: String,
    /// The version of the newest report.
    pub version: u64,
    /// The number of that report's last transition.
    pub transition: u32,
    /// The sequence of the last event.
    pub sequence: u32,
    /// The run time as of that event. The job's `run_seconds` is derived from it at each read.
    pub run_time: RunTime,
    /// Where its time has gone, as of that event. The job's `time` is derived from it at each read.
    /// `None` if an earlier release wrote any of its events.
    pub clock: Option<Clock>,
    /// When the job was last reported again after being recorded as deleted.
    pub found_at: Option<Timestamp>,
    /// Set if the job is recorded as deleted only because an [`Inventory`] (a reconciler's list of
    /// live jobs) omitted it. Only the [`Writer`] reads this.
    #[serde(default)]
    pub missing: Option<Missing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    /// The inventory's version. `None` if an earlier release wrote it, with an unknown scope.
    pub version: Option<u64>,
}

/// An event for the outbox. The payload is opaque to the store.
#[derive(Clone, Debug, Serialize)]
pub struct NewEvent {
    pub id: String,
    pub subject: String,
    pub payload: String,
    /// The object that the event is about, if any, and the event's sequence number for it.
    pub uid: Option<String>,
    pub sequence: Option<u32>,
}

impl TryFrom<&Event> for NewEvent {
    type Error = Error;

    fn try_from(event: &Event) -> Result<Self> {
        Ok(Self {
            id: event.id.clone(),
            subject: Message::subject(event),
            payload: json::encode(event)?,
            uid: Some(event.data.uid.clone()),
            sequence: Some(event.data.sequence),
        })
    }
}

/// A transaction with the exclusive right to write a cluster's history. Dropping it rolls back.
pub struct Writer<'a> {
    store: &'a Store,
    transaction: Transaction<'static, Postgres>,
}

impl Store {
    pub async fn writer(&self) -> Result<Writer<'_>> {
        Ok(Writer { store: self, transaction: self.exclusive("history").await? })
    }
}

impl Writer<'_> {
    pub async fn records(&mut self, uids: &[&str]) -> Result<HashMap<String, Record>> {
        let sql = concat!(
            "SELECT ",
            record_json!(),
            ", missing_version, deleted_at IS NOT NULL AND EXISTS (
                 SELECT FROM events AS e
                 WHERE (e.cluster, e.uid, e.sequence) = (jobs.cluster, jobs.uid, jobs.sequence)
                   AND payload::json #>> '{data,reason}' = 'FoundMissing')
             FROM jobs WHERE cluster = $1 AND uid = ANY($2)"
        );
        let read = |(json, version, is_missing): (String, Option<i64>, bool)| {
            let unreadable = || Error::Refused("this release cannot read the job's row".into());
            let record: Record = parse_row(&json).ok_or_else(unreadable)?;
            let missing = is_missing.then(|| Missing { version: version.map(i64::cast_unsigned) });
            Ok((record.job.uid.clone(), Record { missing, ..record }))
        };
        self.by_keys(sql, uids).await?.into_iter().map(read).collect()
    }

    /// Those of `ids` that history already has.
    pub async fn known_events(&mut self, ids: &[&str]) -> Result<HashSet<String>> {
        let sql = "SELECT id FROM events WHERE cluster = $1 AND id = ANY($2)";
        Ok(self.by_keys::<(String,)>(sql, ids).await?.into_iter().map(|(id,)| id).collect())
    }

    pub async fn manifest_generations(&mut self, uids: &[&str]) -> Result<HashMap<String, i64>> {
        let sql = "SELECT uid, generation FROM manifests WHERE cluster = $1 AND uid = ANY($2)";
        Ok(self.by_keys(sql, uids).await?.into_iter().collect())
    }

    /// The jobs that history has as live, and that are in the inventory's scope but not in its
    /// list.
    pub async fn unlisted(&mut self, inventory: &Inventory) -> Result<Vec<Record>> {
        let namespace = match &inventory.scope {
            None => return Ok(Vec::new()),
            Some(Scope::Cluster) => None,
            Some(Scope::Namespace(name)) => Some(name),
        };
        let mut sql = Sql::new(concat!("SELECT ", record_json!(), " FROM jobs WHERE cluster = "));
        sql.push_bind(&*self.store.cluster).push(" AND deleted_at IS NULL AND ");
        push_kind(&mut sql, &inventory.api_version, &inventory.kind);
        sql.push(" AND uid <> ALL(").push_bind(&inventory.uids).push(")");
        for (test, value) in [
            ("uid >", inventory.after.as_ref()),
            ("uid <=", inventory.through.as_ref()),
            ("namespace =", namespace),
        ] {
            if let Some(value) = value {
                sql.push(format_args!(" AND {test} ")).push_bind(value);
            }
        }
        let query = sql.build_query_scalar::<String>().persistent(false);
        let rows = self.store.call(query.fetch_all(&mut *self.transaction)).await?;
        Ok(rows.iter().filter_map(|row| parse_row(row)).collect())
    }

    /// Inserts or replaces. No job may be given twice.
    pub async fn put_records(&mut self, records: &[&Record]) -> Result<()> {
        let sql = r#"
            INSERT INTO jobs (
                cluster, uid, namespace, name, api_version, kind, phase, reason, message, labels,
                queue, resources, details, pods, retries, created_at, started_at, finished_at,
                deleted_at, cause, predecessor, first_started_at, namespace_uid, version,
                transition, sequence, ran, running_since, found_at, missing_version, clock,
                clock_sequence)
            SELECT $1, j.*, j."startedAt", r.namespace_uid, r.version, r.transition, r.sequence,
                   make_interval(secs => least((r.run_time->>'seconds')::float8, 1e11)),
                   (r.run_time->>'since')::timestamptz, r.found_at, (r.missing->>'version')::bigint,
                   r.clock, r.sequence
            FROM jsonb_to_recordset($2::jsonb) AS r(
                     job jsonb, namespace_uid text, version bigint, transition bigint,
                     sequence bigint, run_time jsonb, found_at timestamptz, missing jsonb,
                     clock jsonb),
                 jsonb_to_record(r.job) AS j(
                     uid text, namespace text, name text, "apiVersion" text, kind text, phase text,
                     reason text, message text, labels jsonb, queue text, resources jsonb,
                     details jsonb, pods jsonb, retries bigint, "createdAt" timestamptz,
                     "startedAt" timestamptz, "finishedAt" timestamptz, "deletedAt" timestamptz,
                     cause jsonb, after jsonb)
            ON CONFLICT (cluster, uid) DO UPDATE SET
                phase = excluded.phase, reason = excluded.reason, message = excluded.message,
                labels = excluded.labels, queue = excluded.queue, resources = excluded.resources,
                details = excluded.details, pods = excluded.pods, retries = excluded.retries,
                started_at = excluded.started_at, finished_at = excluded.finished_at,
                deleted_at = excluded.deleted_at, namespace_uid = excluded.namespace_uid,
                version = excluded.version, transition = excluded.transition,
                sequence = excluded.sequence, cause = excluded.cause,
                ran = excluded.ran, running_since = excluded.running_since,
                found_at = excluded.found_at, missing_version = excluded.missing_version,
                predecessor = excluded.predecessor, clock = excluded.clock,
                clock_sequence = excluded.clock_sequence,
                first_started_at = coalesce(jobs.first_started_at, excluded.started_at)"#;
        self.insert(sql, records).await
    }

    /// Adds events to the outbox. They are published in this order, after the commit.
    pub async fn add_events(&mut self, events: &[NewEvent]) -> Result<()> {
        let sql = "
            INSERT INTO events (cluster, id, subject, payload, uid, sequence)
            SELECT $1, id, subject, payload, uid, sequence
            FROM ROWS FROM (jsonb_to_recordset($2::jsonb) AS (
                id text, subject text, payload text, uid text, sequence bigint)) WITH ORDINALITY
            ORDER BY ordinality";
        self.insert(sql, events).await
    }

    /// Adds each job's attempts. For an existing attempt, only its last output can be added.
    pub async fn add_attempts(&mut self, attempts: &[(&str, &[Attempt])]) -> Result<()> {
        let sql = r#"
            INSERT INTO attempts (
                cluster, uid, role, replica, number, pod, container, node, outcome, exit_code,
                reason, message, started_at, finished_at, diagnosis)
            SELECT $1, job->>0, role, index, number, pod, container, node, outcome, "exitCode",
                   coalesce(reason, ''), coalesce(message, ''), "startedAt", "finishedAt", diagnosis
            FROM jsonb_array_elements($2::jsonb) AS job,
                 jsonb_to_recordset(job->1) AS a(
                     role text, index bigint, number bigint, pod text, container text, node text,
                     outcome text, "exitCode" integer, reason text, message text,
                     "startedAt" timestamptz, "finishedAt" timestamptz, diagnosis jsonb)
            ON CONFLICT DO NOTHING"#;
        self.insert(sql, attempts).await?;

        let sql = "
            UPDATE attempts AS a SET message = q.message
            FROM jsonb_to_recordset($2::jsonb) AS q(
                uid text, role text, index bigint, number bigint, message text, bare text)
            WHERE (a.cluster, a.uid, a.role, a.replica, a.number, a.message)
                = ($1, q.uid, q.role, q.index, q.number, q.bare)";
        let quoting = |uid: &str, attempt: &Attempt| {
            let Attempt { role, index, number, message: bare, .. } =
                attempt.clone().without_output();
            (bare != attempt.message).then(|| {
                serde_json::json!({"uid": uid, "role": role, "index": index, "number": number,
                                   "message": attempt.message, "bare": bare})
            })
        };
        let all =
            attempts.iter().flat_map(|(uid, all)| all.iter().filter_map(|it| quoting(uid, it)));
        self.insert(sql, &Vec::from_iter(all)).await
    }

    /// Copies the blamed attempt's last output into each job's cause. Only one of a job's many
    /// reports carries that output.
    pub async fn quote_causes(&mut self, uids: &[&str]) -> Result<()> {
        let sql = "
            UPDATE jobs AS j SET cause = jsonb_set(cause, '{attempt,message}', to_jsonb(a.message))
            FROM attempts AS a
            WHERE j.cluster = $1 AND j.uid = ANY(ARRAY(SELECT jsonb_array_elements_text($2::jsonb)))
              AND (a.cluster, a.uid, a.role, a.replica, a.number)
                = (j.cluster, j.uid, cause #>> '{attempt,role}',
                   (cause #>> '{attempt,index}')::bigint, (cause #>> '{attempt,number}')::bigint)
              AND a.message <> coalesce(cause #>> '{attempt,message}', '')";
        self.insert(sql, uids).await
    }

    /// Keeps, for each job, the manifest of the highest generation.
    pub async fn put_manifests(&mut self, manifests: &[&Manifest]) -> Result<()> {
        let sql = "
            INSERT INTO manifests (cluster, uid, generation, body, cut)
            SELECT DISTINCT ON (uid) $1, uid, generation, body, cut
            FROM jsonb_to_recordset($2::jsonb) AS m(
                uid text, generation bigint, body text, cut boolean)
            ORDER BY uid, generation DESC
            ON CONFLICT (cluster, uid) DO UPDATE
            SET generation = excluded.generation, body = excluded.body, cut = excluded.cut
            WHERE excluded.generation > manifests.generation";
        let unpack = |manifest: &&Manifest| {
            let Manifest { uid, generation, cut, .. } = manifest;
            let body = manifest.text().map_err(|error| Error::Refused(error.to_string()))?;
            Ok(serde_json::json!({"uid": uid, "generation": generation, "body": body, "cut": cut}))
        };
        for chunk in manifests.chunks(MANIFESTS_PER_STATEMENT) {
            let rows = chunk.iter().map(unpack).collect::<Result<Vec<_>>>()?;
            self.insert(sql, &rows).await?;
        }
        Ok(())
    }

    pub async fn commit(self) -> Result<()> {
        self.store.call(self.transaction.commit()).await
    }

    pub(crate) async fn by_keys<R>(&mut self, sql: &'static str, keys: &[&str]) -> Result<Vec<R>>
    where
        R: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow> + Send + Unpin,
    {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        // Planned each time: a plan kept from when the table was empty would scan all of it.
        let query = sqlx::query_as(sql).persistent(false).bind(&*self.store.cluster).bind(keys);
        self.store.call(query.fetch_all(&mut *self.transaction)).await
    }

    pub(crate) async fn insert<R: Serialize>(
        &mut self,
        sql: &'static str,
        rows: &[R],
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let rows = json::encode(&rows)?;
        let query = sqlx::query(sql).persistent(false).bind(&*self.store.cluster).bind(rows);
        self.store.call(query.execute(&mut *self.transaction)).await.map(drop)
    }
}
