//! All of Slipway's SQL: history, the ledger, the outbox and their migrations.
//!
//! A [`Store`] reads and writes the rows of one cluster. Rows travel to and from Postgres as JSON,
//! a whole batch in one statement.

mod deliveries;
mod erasure;
mod error;
mod filter;
mod json;
mod ledger;
mod list;
mod logs;
mod outbox;
mod portion;
mod queues;
mod read;
mod retention;
mod rollups;
mod usage;
mod write;

use std::{sync::Arc, time::Duration};

use slipway_runtime::{Backoff, Context, SecretUrl};
use sqlx::{
    Connection, PgConnection, PgPool, Postgres, Transaction,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::sync::OnceCell;

pub use error::{Error, Result};
pub use filter::{Filter, LabelTest, Visible};
pub use json::key_text;
pub use ledger::{Entry, Ledger, Revocation, RunTime};
pub use list::{Batch, JobKey, Listing};
pub use outbox::{OutboxEvent, Progress, Turn};
pub use portion::Portion;
pub use read::{AttemptKey, StoredManifest};
pub use rollups::{Rollup, Underway};
pub use usage::{GroupBy, UsageReport};
pub use write::{Missing, NewEvent, Record, Writer};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Bounds a call to a server that has stopped answering.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: u32 = 8;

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
    pool: PgPool,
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
        let pool = PgPoolOptions::new()
            .max_connections(MAX_CONNECTIONS)
            .acquire_timeout(CONNECT_TIMEOUT)
            .connect_lazy_with(options);
        Ok(Self { pool, url, cluster: cluster.into(), migrated: Arc::default() })
    }

    /// Opens the store of a service, whose readiness then follows the database.
    pub fn for_service(context: &Context, settings: &Settings) -> Result<Self> {
        let store = Self::open(settings, context.cluster_name())?;
        let checked = store.clone();
        context.ready_when("postgres", move || {
            let store = checked.clone();
            async move { store.check().await.map_err(|error| error.to_string()) }
        });
        Ok(store)
    }

    /// Brings the schema up to date. Several processes may do so at once, and migrations that only
    /// a newer version knows are left alone.
    pub async fn migrate(&self) -> Result<()> {
        // Not from the pool: a failed migration keeps its lock until the connection closes.
        let options = self.pool.connect_options();
        let mut connection = self.call(PgConnection::connect_with(&options)).await?;
        let mut migrator = sqlx::migrate!("../../migrations");
        let outcome =
            migrator.set_ignore_missing(true).run_direct(None, &mut connection, false).await;
        let _ = connection.close().await;
        outcome.map_err(|error| Error::of_migration(&self.url, error))?;
        let _ = self.migrated.set(());
        Ok(())
    }

    /// Migrates, waiting for as long as Postgres is away.
    pub async fn migrate_when_up(&self) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            match self.migrate().await {
                Err(error @ Error::Unavailable { .. }) => tracing::warn!(%error, "trying again"),
                outcome => return outcome,
            }
            backoff.wait().await;
        }
    }

    async fn check(&self) -> Result<()> {
        if !self.migrated.initialized() {
            let cause = "it has not been reached and migrated yet";
            return Err(Error::unavailable(&self.url, cause));
        }
        self.probe().await
    }

    /// Whether Postgres answers, and has our tables.
    pub async fn probe(&self) -> Result<()> {
        self.call(sqlx::query("SELECT FROM outbox LIMIT 1").execute(&self.pool)).await.map(drop)
    }

    /// Begins a transaction that no other process has for the same `purpose` and cluster. Postgres
    /// ends it if we fall silent, so a paused process does not hold up its peers.
    async fn exclusive(&self, purpose: &str) -> Result<Transaction<'static, Postgres>> {
        let mut transaction = self.call(self.pool.begin()).await?;
        let lock = sqlx::query(
            "SELECT set_config('idle_in_transaction_session_timeout', '15s', true),
                    pg_advisory_xact_lock(hashtext('slipway ' || $1), hashtext($2))",
        );
        self.call(lock.bind(purpose).bind(&*self.cluster).execute(&mut *transaction)).await?;
        Ok(transaction)
    }

    async fn call<T>(&self, request: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match tokio::time::timeout(CALL_TIMEOUT, request).await {
            Ok(answer) => answer.map_err(|error| Error::of_query(&self.url, &error)),
            Err(_) => Err(Error::unavailable(&self.url, format!("no answer in {CALL_TIMEOUT:?}"))),
        }
    }
}
