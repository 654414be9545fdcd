//! Reads pages that are limited in bytes, and tolerates rows that cannot be parsed.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use slipway_messages::rest::Job;

use crate::{Record, Result, Sql, Store};

/// A page ends with the row that takes it to this size.
const MAX_BYTES: usize = 8 << 20;

/// The next rows of a list.
#[derive(Debug)]
pub struct RowPage<T> {
    pub items: Vec<T>,
    pub has_more: bool,
}

impl Store {
    /// Reads at most `size` rows. `select` pushes a query for one text column and `size + 1` rows.
    /// Rows for which `read` returns `None` are left out.
    pub(crate) async fn page<T>(
        &self,
        size: u32,
        select: impl FnOnce(&mut Sql),
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<RowPage<T>> {
        let mut sql = Sql::new(
            "SELECT body FROM (
                 SELECT body, sum(octet_length(body)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes FROM (",
        );
        select(&mut sql);
        sql.push(format_args!(
            ") AS chosen(body)) AS sized WHERE bytes - octet_length(body) < {MAX_BYTES}"
        ));
        // Planned each time, since the best index depends on the values.
        let query = sql.build_query_scalar::<String>().persistent(false);
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        let is_full = rows.iter().map(String::len).sum::<usize>() >= MAX_BYTES;
        let items = rows.iter().take(size as usize).filter_map(|row| read(row)).collect();
        Ok(RowPage { items, has_more: is_full || rows.len() > size as usize })
    }
}

/// Logs no part of the row, which may hold a program's output.
pub(crate) fn parse_row<T: DeserializeOwned>(json: &str) -> Option<T> {
    let read = serde_json::from_str(json).ok();
    if read.is_none() {
        tracing::warn!(row = std::any::type_name::<T>(), "history has a row that cannot be read");
    }
    read
}

/// Parses a record, dropping the job's unreadable fields. The job's message then names them.
pub(crate) fn parse_record_leniently(json: &str) -> Option<Record> {
    if let Some(whole) = parse_row(json) {
        return Some(whole);
    }
    let row: Value = serde_json::from_str(json).ok()?;
    let mut kept = json!(Job::default());
    let mut unreadable = Vec::new();
    for (field, value) in row["job"].as_object()? {
        let mut candidate = kept.clone();
        candidate[field] = value.clone();
        match serde_json::from_value::<Job>(candidate.clone()) {
            Ok(_) => kept = candidate,
            Err(_) => unreadable.push(field.as_str()),
        }
    }
    let mut job: Job = serde_json::from_value(kept).ok()?;
    if !unreadable.is_empty() {
        "Unreadable".clone_into(&mut job.reason);
        job.message =
            format!("This release cannot read the job's {} in history.", unreadable.join(", "));
    }
    let namespace_uid = row["namespace_uid"].as_str()?.to_owned();
    Some(Record { job, namespace_uid, ..Record::default() })
}
