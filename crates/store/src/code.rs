//! The code snapshots of jobs from `slipway run`.

use slipway_messages::internal::CodePart;
use slipway_messages::lineage::CODE;

use crate::{Result, Store, Writer};

/// Parts are written this many at a time, since each may be half a megabyte long.
const PARTS_PER_STATEMENT: usize = 8;

impl Writer<'_> {
    /// Adds parts. One that a job already has stays as it is.
    pub async fn add_code(&mut self, parts: &[&CodePart]) -> Result<()> {
        let sql = "
            WITH given AS MATERIALIZED (
                SELECT uid, index, bytes, sha256(bytes) AS hash
                FROM jsonb_to_recordset($2::jsonb) AS p(uid text, index integer, data text),
                     decode(data, 'base64') AS bytes
            ), added AS (
                INSERT INTO code_parts (cluster, uid, part, hash)
                SELECT $1, uid, index, hash FROM given
                ON CONFLICT DO NOTHING RETURNING hash)
            INSERT INTO code_blobs (cluster, hash, data)
            SELECT $1, hash, bytes FROM given WHERE hash IN (SELECT hash FROM added)
            ON CONFLICT DO NOTHING";
        for chunk in parts.chunks(PARTS_PER_STATEMENT) {
            self.insert(sql, chunk).await?;
        }
        Ok(())
    }
}

impl Store {
    /// A job's whole archive. `None` unless its parts add up to the digest that the job names.
    pub async fn code(&self, uid: &str) -> Result<Option<Vec<u8>>> {
        let query = sqlx::query_scalar(
            "SELECT archive
             FROM (SELECT string_agg(data, '' ORDER BY part) AS archive
                   FROM code_parts JOIN code_blobs USING (cluster, hash)
                   WHERE cluster = $1 AND uid = $2) AS whole
             WHERE 'sha256:' || encode(sha256(archive), 'hex')
                 = (SELECT details->>$3 FROM jobs WHERE cluster = $1 AND uid = $2)",
        );
        let query = query.persistent(false).bind(&*self.cluster).bind(uid).bind(CODE);
        self.call(query.fetch_optional(&self.pool)).await
    }
}
