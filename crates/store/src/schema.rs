//! Migrates the schema, and prevents writes to an incompatible newer one.

use slipway_runtime::Backoff;
use sqlx::migrate::Migrator;
use sqlx::{AssertSqlSafe, Executor};

use crate::{Error, Result, Store};

/// A migration takes this advisory lock exclusively, and all other transactions share it.
const LOCK: &str = "hashtext('slipway schema')";
/// A later release's migration is ignored, so that a rollback works, unless its file is named like
/// `0009_breaking_NAME.sql`.
const IS_BREAKING: &str = "description LIKE 'breaking %'";

fn migrator() -> Migrator {
    let mut migrator = sqlx::migrate!("../../migrations");
    // sqlx's own lock belongs to the session, which a pooler shares between clients.
    migrator.set_locking(false).set_ignore_missing(true);
    migrator
}

fn known_version() -> i64 {
    migrator().iter().map(|migration| migration.version).max().unwrap_or(0)
}

/// SQL that keeps migrations out of a transaction, and makes it read-only after a later, breaking one.
pub(crate) fn guard() -> String {
    format!(
        "SELECT pg_advisory_xact_lock_shared({LOCK});
         SELECT set_config('transaction_read_only', 'on', true)
         FROM _sqlx_migrations WHERE version > {} AND {IS_BREAKING}",
        known_version()
    )
}

/// The server's version and the schema's state.
#[derive(Debug, sqlx::FromRow)]
pub struct DatabaseInfo {
    /// Of Postgres, such as 15.
    pub major_version: i32,
    is_read_only: bool,
    /// The applied migrations that this release knows or that are breaking, in order.
    versions: Vec<i64>,
    checksums: Vec<Vec<u8>>,
}

impl DatabaseInfo {
    fn is_current(&self) -> bool {
        let ours = migrator();
        let theirs = self.checksums.iter().map(Vec::as_slice);
        theirs.eq(ours.iter().map(|migration| &*migration.checksum))
    }

    fn check_not_newer(&self) -> Result<()> {
        match (self.versions.last(), known_version()) {
            (Some(&found), known) if found > known => Err(Error::NewerSchema { found, known }),
            _ => Ok(()),
        }
    }
}

impl Store {
    /// Brings the schema up to date. Several processes may do so at once.
    pub async fn migrate(&self) -> Result<()> {
        // Most starts have nothing to do, and so need no lock and no write.
        let info = self.info().await.ok();
        info.as_ref().map_or(Ok(()), DatabaseInfo::check_not_newer)?;
        if !info.is_some_and(|info| info.is_current()) {
            let migrator = migrator();
            for version in Vec::from_iter(migrator.iter().map(|migration| migration.version)) {
                let mut transaction = self.timed(self.pool.begin_unguarded()).await?;
                let apply = async {
                    let lock = AssertSqlSafe(format!("SELECT pg_advisory_xact_lock({LOCK})"));
                    transaction.execute(lock).await?;
                    migrator.run_direct(Some(version), &mut *transaction, false).await?;
                    Ok(transaction.commit().await?)
                };
                apply.await.map_err(|error| Error::from_migration(&self.url, error))?;
            }
        }
        let _ = self.migrated.set(());
        Ok(())
    }

    /// Migrates, retrying while Postgres is unavailable, read-only or newer than this release.
    pub async fn migrate_when_up(&self) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            match self.migrate().await {
                Err(error @ (Error::Unavailable { .. } | Error::NewerSchema { .. })) => {
                    tracing::warn!(%error, "trying again");
                }
                outcome => return outcome,
            }
            backoff.wait().await;
        }
    }

    /// Whether Postgres answers, has our schema, and takes writes.
    pub async fn probe(&self) -> Result<DatabaseInfo> {
        let info = self.info().await?;
        info.check_not_newer()?;
        if info.is_read_only {
            return Err(Error::read_only(&self.url));
        }
        if info.versions.last() != Some(&known_version()) {
            return Err(Error::unavailable(&self.url, "it has not been migrated yet"));
        }
        Ok(info)
    }

    /// Whether Postgres answers, once the schema has been migrated.
    pub(crate) async fn probe_reading(&self) -> Result<()> {
        if !self.migrated.initialized() {
            self.probe().await?;
        }
        self.info().await.map(drop)
    }

    /// Tells a standby from a newer schema. [`guard`] makes both fail with the same SQLSTATE.
    pub(crate) async fn read_only_cause(&self) -> Error {
        let newer = self.info().await.ok().and_then(|it| it.check_not_newer().err());
        newer.unwrap_or_else(|| Error::read_only(&self.url))
    }

    async fn info(&self) -> Result<DatabaseInfo> {
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "WITH had AS (SELECT * FROM _sqlx_migrations WHERE version <= {} OR {IS_BREAKING})
             SELECT current_setting('server_version_num')::int / 10000 AS major_version,
                    current_setting('transaction_read_only')::bool AS is_read_only,
                    ARRAY(SELECT version FROM had ORDER BY version) AS versions,
                    ARRAY(SELECT checksum FROM had ORDER BY version) AS checksums",
            known_version()
        )));
        self.timed(async {
            let mut transaction = self.pool.begin_unguarded().await?;
            let info = query.fetch_one(&mut *transaction).await?;
            transaction.commit().await.map(|()| info)
        })
        .await
    }
}
