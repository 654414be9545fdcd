//! Connections that work behind a pooler in transaction mode, and that follow a failover.
//!
//! A pooler keeps a client on one server connection only within a transaction, and sqlx prepares
//! and runs a statement in two steps. So every statement runs in a transaction, none has a name,
//! and nothing is kept in the session.

use std::io::ErrorKind;
use std::sync::LazyLock;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use sqlx::postgres::{
    PgConnectOptions, PgPoolOptions, PgQueryResult, PgRow, PgStatement, PgTypeInfo,
};
use sqlx::{
    Connection, Describe, Either, Execute, Executor, PgConnection, PgPool, Postgres, Result, Row,
    SqlStr, Transaction,
};

use crate::{CALL_TIMEOUT, schema};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_CONNECTIONS: u32 = 8;

/// Postgres ends an idle transaction, so that a frozen process cannot block its peers.
///
/// Compiling a query with many subplans takes seconds, and running it takes milliseconds.
const BEGIN: &str =
    "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '15s'; SET LOCAL jit = off";

/// Boxed, since the future that makes a connection would take much of each caller's stack.
type BeginFuture<'a> = BoxFuture<'a, Result<Transaction<'static, Postgres>>>;

/// As an executor, it gives each statement a transaction of its own, and reads all rows at once.
#[derive(Clone, Debug)]
pub struct Pool(PgPool);

impl Pool {
    pub fn new(options: PgConnectOptions) -> Self {
        // PgBouncer refuses a startup parameter that it does not know.
        let options = options.extra_float_digits(None).statement_cache_capacity(0);
        let pool = PgPoolOptions::new()
            .max_connections(MAX_CONNECTIONS)
            .acquire_timeout(CONNECT_TIMEOUT)
            .test_before_acquire(false)
            .before_acquire(|connection, _| is_writable(connection).boxed())
            .after_release(|connection, _| ping(connection).boxed());
        Self(pool.connect_lazy_with(options))
    }

    /// Begins a transaction, which cannot write to a schema that is newer than ours.
    pub fn begin(&self) -> BeginFuture<'_> {
        static GUARDED: LazyLock<String> =
            LazyLock::new(|| format!("{BEGIN}; {}", schema::guard()));
        self.0.begin_with(GUARDED.as_str()).boxed()
    }

    /// Begins a transaction without the schema check, for migrations and probes.
    pub fn begin_unguarded(&self) -> BeginFuture<'_> {
        self.0.begin_with(BEGIN).boxed()
    }
}

/// Discards connections to a demoted primary: the address may lead to the new one by now.
async fn is_writable(connection: &mut PgConnection) -> Result<bool> {
    let row = connection.fetch_one("SHOW transaction_read_only").await?;
    Ok(row.try_get::<&str, _>(0)? == "off")
}

/// Without a timeout, the pool would wait for ever on a vanished server, and lose a connection.
async fn ping(connection: &mut PgConnection) -> Result<bool> {
    let answer = tokio::time::timeout(CALL_TIMEOUT, connection.ping()).await;
    answer.map_err(|_| sqlx::Error::Io(ErrorKind::TimedOut.into()))?.map(|()| true)
}

impl<'c> Executor<'c> for &'c Pool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<PgQueryResult, PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        let all = async move {
            let mut transaction = self.begin().await?;
            let steps: Vec<_> = transaction.fetch_many(query).try_collect().await?;
            transaction.commit().await?;
            Result::<_>::Ok(stream::iter(steps).map(Ok))
        };
        stream::once(all).try_flatten().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        async move { self.fetch(query).try_next().await }.boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        types: &'e [PgTypeInfo],
    ) -> BoxFuture<'e, Result<PgStatement>>
    where
        'c: 'e,
    {
        self.0.prepare_with(sql, types)
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<Describe<Postgres>>>
    where
        'c: 'e,
    {
        self.0.describe(sql)
    }
}
