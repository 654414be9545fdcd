//! All of Slipway's SQL: history, the ledger, the outbox and their migrations.
//!
//! A [`Store`] reads and writes the rows of one cluster. Rows travel to and from Postgres as JSON,
//! a whole batch in one statement.

mod billing;
mod charges;
mod code;
mod deliveries;
mod erasure;
mod error;
mod filter;
mod hardware;
mod image;
mod json;
mod ledger;
mod lineage;
mod list;
mod logs;
mod lost_time;
mod outbox;
mod page;
mod past_work;
mod pool;
mod progress;
mod queues;
mod read;
mod retention;
mod rollups;
mod schema;
mod submitters;
mod trim;
mod usage;
mod write;

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use slipway_runtime::{Context, SecretUrl};
use sqlx::{Postgres, Transaction, postgres::PgConnectOptions};
use tokio::sync::OnceCell;

use crate::pool::Pool;
pub use charges::{Charge, ChargeBook, Checkpoint, Precedent};
pub use error::{Error, Outage, Result};
pub use filter::{Filter, LabelRequirement, Visible};
pub use hardware::ReportedFault;
pub use image::ImageRef;
pub use json::key_text;
pub use ledger::{Ledger, LedgerEntry, MeanRunTime, Revocation};
pub use list::{EventBatch, JobKey, JobQuery};
pub use outbox::{Backlog, OutboxEvent, OutboxLock, OutboxPosition};
pub use page::RowPage;
pub use read::{AttemptKey, StoredManifest};
pub use rollups::{Rollup, UnfinishedJobs};
pub use schema::DatabaseInfo;
pub use submitters::Submission;
pub use trim::trim_labels;
pub use usage::{Account, GroupBy, UsageReport};
pub use write::{Missing, NewEvent, Record, Writer};

type Sql = sqlx::QueryBuilder<Postgres>;

/// The timeout for a server that has stopped answering.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Just under the timeout of `/readyz`, whose own error would not name the database.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1900);

/// The settings of a service that uses Postgres.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "store")]
pub struct Settings {
    /// Postgres database that holds history, as `postgres://user:password@host/database`
    #[arg(long, env = "SLIPWAY_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub database_url: SecretUrl,
}

/// One cluster's history. Clones are cheap and share a pool of connections.
#[derive(Clone)]
pub struct Store {
    pool: Pool,
    url: SecretUrl,
    cluster: Arc<str>,
    migrated: Arc<OnceCell<()>>,
}

impl Store {
    /// Fails only on a malformed URL: connections are made when they are needed.
    pub fn open(settings: &Settings, cluster: &str) -> Result<Self> {
        let url = settings.database_url.clone();
        let is_postgres = ["postgres://", "postgresql://"].map(|s| url.expose().starts_with(s));
        let options = match url.expose().parse::<PgConnectOptions>() {
            Ok(options) if is_postgres.contains(&true) => options.application_name("slipway"),
            _ => return Err(Error::Url(url)),
        };
        let pool = Pool::new(options);
        Ok(Self { pool, url, cluster: cluster.into(), migrated: Arc::default() })
    }

    /// Opens the store of a service, which is then ready only while it can write.
    pub fn for_service(context: &Context, settings: &Settings) -> Result<Self> {
        Self::open_checked(context, settings, |store| async move { store.probe().await.map(drop) })
    }

    /// Like [`Self::for_service`], but the service stays ready while the database is read-only.
    pub fn for_reader(context: &Context, settings: &Settings) -> Result<Self> {
        Self::open_checked(context, settings, |store| async move { store.probe_reading().await })
    }

    /// Opens a store, and makes `/readyz` depend on `check`.
    fn open_checked<F>(context: &Context, settings: &Settings, check: fn(Self) -> F) -> Result<Self>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let opened = Self::open(settings, context.cluster_name())?;
        let store = opened.clone();
        context.ready_when("postgres", move || {
            let late = Error::unavailable(&store.url, format!("no answer in {PROBE_TIMEOUT:?}"));
            let answer = tokio::time::timeout(PROBE_TIMEOUT, check(store.clone()));
            answer.map(|answer| answer.unwrap_or(Err(late)).map_err(|error| error.to_string()))
        });
        Ok(opened)
    }

    /// Begins a transaction that holds an advisory lock on `purpose` and the cluster.
    async fn exclusive(&self, purpose: &str) -> Result<Transaction<'static, Postgres>> {
        let mut transaction = self.call(self.pool.begin()).await?;
        let lock =
            sqlx::query("SELECT pg_advisory_xact_lock(hashtext('slipway ' || $1), hashtext($2))");
        self.call(lock.bind(purpose).bind(&*self.cluster).execute(&mut *transaction)).await?;
        Ok(transaction)
    }

    async fn call<T>(&self, request: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match self.timed(request).await {
            Err(Error::Unavailable { cause: Outage::ReadOnly, .. }) => {}
            answer => return answer,
        }
        Err(self.read_only_cause().boxed().await)
    }

    async fn timed<T>(&self, request: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match tokio::time::timeout(CALL_TIMEOUT, request).await {
            Ok(answer) => answer.map_err(|error| Error::from_query(&self.url, &error)),
            Err(_) => Err(Error::unavailable(&self.url, format!("no answer in {CALL_TIMEOUT:?}"))),
        }
    }
}
