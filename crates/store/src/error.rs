use slipway_runtime::SecretUrl;
use sqlx::migrate::MigrateError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "--database-url: {0} is not like postgres://user:password@host/database \
         (percent-encode punctuation in a password)"
    )]
    Url(SecretUrl),
    /// Trying again later may work.
    #[error(
        "Postgres at {url} is unavailable ({cause}); \
         check that it runs, and that --database-url is right"
    )]
    Unavailable { url: SecretUrl, cause: Outage },
    /// The data is invalid, so a retry would fail too.
    #[error("Postgres refuses a value: {0}")]
    Refused(String),
    #[error("another leader has taken the ledger, or it was restored from a backup")]
    Superseded,
    #[error(
        "the database has version {found} of Slipway's schema, and this release knows only up to \
         {known}, so it writes nothing; run the newer release, or restore a backup from before it"
    )]
    NewerSchema { found: i64, known: i64 },
    #[error("the database cannot be migrated")]
    Migration(#[source] MigrateError),
}

/// Why Postgres is unavailable.
#[derive(Debug, thiserror::Error)]
pub enum Outage {
    #[error("it is read-only, as a standby is")]
    ReadOnly,
    #[error("{0}")]
    Other(String),
}

/// The SQLSTATE classes for bad data, a broken constraint and a value past a limit.
const DATA_ERRORS: [&str; 3] = ["22", "23", "54"];
/// The classes for a lost connection, a read-only or idle transaction, a serialization failure, a
/// lack of resources and a server shutdown.
const OUTAGES: [&str; 5] = ["08", "25", "40", "53", "57"];
const READ_ONLY_TRANSACTION: &str = "25006";
const UNDEFINED_TABLE: &str = "42P01";

impl Error {
    pub(crate) fn unavailable(url: &SecretUrl, cause: impl ToString) -> Self {
        Self::Unavailable { url: url.clone(), cause: Outage::Other(cause.to_string()) }
    }

    pub(crate) fn read_only(url: &SecretUrl) -> Self {
        Self::Unavailable { url: url.clone(), cause: Outage::ReadOnly }
    }

    pub(crate) fn from_query(url: &SecretUrl, error: &sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(cause) if has_code(&DATA_ERRORS, error) => {
                Self::Refused(cause.message().to_owned())
            }
            sqlx::Error::Database(_) if has_code(&[UNDEFINED_TABLE], error) => {
                Self::unavailable(url, "it lacks Slipway's tables, which `slipway migrate` makes")
            }
            _ if has_code(&[READ_ONLY_TRANSACTION], error) => Self::read_only(url),
            sqlx::Error::Database(cause) => Self::unavailable(url, cause.message()),
            sqlx::Error::Io(cause) => Self::unavailable(url, cause),
            sqlx::Error::PoolTimedOut => Self::unavailable(url, "no connection could be made"),
            other => Self::unavailable(url, other),
        }
    }

    pub(crate) fn from_migration(url: &SecretUrl, error: MigrateError) -> Self {
        match &error {
            MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _)
                if cause.as_database_error().is_none() || has_code(&OUTAGES, cause) =>
            {
                Self::from_query(url, cause)
            }
            _ => Self::Migration(error),
        }
    }
}

fn has_code(classes: &[&str], error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| classes.iter().any(|class| code.starts_with(class)))
}
