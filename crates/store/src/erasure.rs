//! Erases one job from history, on an administrator's request.

use std::collections::HashSet;

use crate::{Result, Store, Writer};

impl Store {
    /// Deletes a job with all that belongs to it, some of it by a trigger. Totals and charges stay.
    /// Does nothing, and returns `false`, while one of its events is unpublished.
    pub async fn erase(&self, uid: &str, by: &str) -> Result<bool> {
        let mut transaction = self.exclusive("history").await?;
        let query = sqlx::query_scalar(
            "WITH free AS (
                 SELECT $2::text COLLATE \"C\" AS uid WHERE NOT EXISTS (
                     SELECT FROM events LEFT JOIN outbox USING (cluster)
                     WHERE cluster = $1 AND uid = $2 AND (cursor <= published) IS NOT true)
             ), e AS (DELETE FROM events WHERE cluster = $1 AND uid = (SELECT uid FROM free)
             ), j AS (DELETE FROM jobs WHERE cluster = $1 AND uid = (SELECT uid FROM free)
             ), a AS (DELETE FROM attempts WHERE cluster = $1 AND uid = (SELECT uid FROM free)
             ), m AS (DELETE FROM manifests WHERE cluster = $1 AND uid = (SELECT uid FROM free)
             ), l AS (DELETE FROM logs WHERE cluster = $1 AND uid = (SELECT uid FROM free)
             ), mark AS (
                 INSERT INTO erasures (cluster, uid, erased_by) SELECT $1, uid, $3 FROM free
                 ON CONFLICT DO NOTHING
             )
             SELECT EXISTS (SELECT FROM free)",
        );
        let query = query.persistent(false).bind(&*self.cluster).bind(uid).bind(by);
        let is_erased = self.call(query.fetch_one(&mut *transaction)).await?;
        self.call(transaction.commit()).await?;
        Ok(is_erased)
    }
}

impl Writer<'_> {
    /// Those of `uids` that have been erased.
    pub async fn erased(&mut self, uids: &[&str]) -> Result<HashSet<String>> {
        let sql = "SELECT uid FROM erasures WHERE cluster = $1 AND uid = ANY($2)";
        Ok(self.by_keys::<(String,)>(sql, uids).await?.into_iter().map(|(uid,)| uid).collect())
    }
}
