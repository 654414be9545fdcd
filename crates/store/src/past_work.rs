//! What became of work that other work waits for.

use slipway_messages::internal::{OutcomeQuery, PastWork};
use slipway_messages::output::MayHoldOutput;

use crate::page::parse_row;
use crate::{Result, Store, json};

impl Store {
    /// For each of the query's kinds, the latest work of that name in the asker's namespace.
    pub async fn past_work(&self, asked: &OutcomeQuery) -> Result<Vec<PastWork>> {
        let query = sqlx::query_scalar::<_, String>(
            "SELECT json_build_object(
                 'work', json_build_object(
                     'apiVersion', api_version, 'kind', kind, 'name', name, 'uid', uid),
                 'phase', phase, 'reason', reason, 'message', message,
                 'deleted', deleted_at IS NOT NULL)::text
             FROM (SELECT DISTINCT ON (api_version, kind)
                          api_version, kind, name, uid, phase, reason, message, deleted_at
                   FROM jobs
                   WHERE cluster = $1 AND namespace = $2 AND name = $3
                     AND namespace_uid = nullif($4, '') AND uid <> $5 AND ($6::text IS NULL OR uid = $6)
                     AND (api_version, kind) IN (
                         SELECT pair->>0, pair->>1 FROM jsonb_array_elements($7::jsonb) AS pair)
                   ORDER BY api_version, kind, created_at DESC, version DESC) AS latest",
        );
        let query = query
            .persistent(false)
            .bind(&*self.cluster)
            .bind(&asked.asker.namespace)
            .bind(&asked.name)
            .bind(&asked.asker.namespace_uid)
            .bind(&asked.asker.uid)
            .bind(&asked.uid)
            .bind(json::encode(&asked.kinds)?);
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        let found = rows.iter().filter_map(|row| parse_row::<PastWork>(row));
        Ok(found.map(|it| PastWork { message: it.message.without_output(), ..it }).collect())
    }
}
