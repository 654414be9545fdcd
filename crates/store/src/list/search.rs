//! Lists of the jobs whose names hold a text.
//!
//! No one plan suits every text. The index of names finds all matches before it can sort them,
//! which is slow for a common text, and a scan in the list's order is slow for a rare one. So a
//! search first scans a bounded number of jobs, and takes the index only if they hold few matches.

use slipway_messages::rest::Sort;

use super::JobQuery;
use crate::filter::push_name_test;
use crate::{Filter, LabelRequirement, Result, Sql, Store};

/// The number of jobs in the first scan.
const SAMPLE: u32 = 1000;
/// A text is rare if fewer than one in this many names hold it.
const RARITY: u32 = 200;
/// The length of a term in `slipway_name_terms`.
const TERM_CHARS: usize = 5;

impl Store {
    /// The UIDs of the page and of one job more, or `None` if the text is too rare for a scan.
    pub(super) async fn scan_names(
        &self,
        request: &JobQuery<'_>,
        text: &str,
    ) -> Result<Option<Vec<String>>> {
        let filter = &Filter { search: None, ..request.filter.clone() };
        let unsearched = JobQuery { filter, ..request.clone() };
        let label = self.driving_label(&unsearched).await?;
        let wanted = request.size + 1;
        for rows in [SAMPLE, (wanted * RARITY).max(2 * SAMPLE)] {
            let mut sql = Sql::new("");
            unsearched.push_scan(&self.cluster, label, text, rows, &mut sql);
            let query = sql.build_query_as::<(String, bool, bool)>().persistent(false);
            let found = self.call(query.fetch_all(&self.pool)).await?;
            let is_cut_short = found.last().is_some_and(|(_, _, is_last)| *is_last);
            let matches = found.into_iter().filter_map(|(uid, holds, _)| holds.then_some(uid));
            let matches = Vec::from_iter(matches);
            if matches.len() == wanted as usize || !is_cut_short {
                return Ok(Some(matches));
            }
            if matches.len() < (rows / RARITY) as usize {
                break;
            }
        }
        Ok(None)
    }
}

impl JobQuery<'_> {
    /// Of the list's next `rows` jobs, selects those that match and the very last: each one's UID,
    /// whether it matches, and whether it is that last one.
    fn push_scan(
        &self,
        cluster: &str,
        label: Option<&LabelRequirement>,
        text: &str,
        rows: u32,
        sql: &mut Sql,
    ) {
        sql.push(format_args!("SELECT uid, holds, place = {rows} FROM (SELECT uid, "));
        push_name_test(sql, text);
        sql.push(" AS holds, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS place FROM (");
        sql.push("SELECT uid, name FROM (");
        JobQuery { size: rows - 1, ..self.clone() }.push_rows(cluster, label, sql);
        sql.push(format_args!(
            ") AS listed ORDER BY {} LIMIT {rows}) AS scanned) AS tested
             WHERE holds OR place = {rows} LIMIT {}",
            self.order(),
            self.size + 1
        ));
    }

    /// Sorts the names that the index finds, and looks up each job until the page is full.
    /// `OFFSET 0` stops the planner from choosing another join order.
    pub(super) fn push_by_name(&self, cluster: &str, text: &str, sql: &mut Sql) {
        let terms = terms_query(self.filter.namespace.as_deref(), text);
        sql.push("SELECT j.* FROM (SELECT uid, name, created_at FROM job_names WHERE cluster = ");
        sql.push_bind(cluster).push(" AND slipway_name_terms(namespace, name) @@ ");
        sql.push_bind(terms).push("::tsquery AND ");
        push_name_test(sql, text);
        self.filter.push_times(sql);
        // Only the job's own row has the time at which it finished.
        let is_sorted_here = self.sort != Sort::Finished;
        if is_sorted_here {
            self.push_start(sql);
            sql.push(format_args!(" ORDER BY {}", self.order()));
        }
        sql.push(" OFFSET 0) AS n, LATERAL (SELECT * FROM (SELECT * FROM jobs WHERE cluster = ");
        sql.push_bind(cluster).push(" AND uid = n.uid OFFSET 0) AS one");
        self.filter.push(cluster, sql);
        if !is_sorted_here {
            self.push_start(sql.push(" AND finished_at IS NOT NULL"));
        }
        let table = if is_sorted_here { "n." } else { "j." };
        let order = self.order().replace(", ", &format!(", {table}"));
        sql.push(format_args!(" OFFSET 0) AS j ORDER BY {table}{order} LIMIT {}", self.size + 1));
    }
}

/// A `tsquery` that `slipway_name_terms` meets for every name that holds the text.
fn terms_query(namespace: Option<&str>, text: &str) -> String {
    let quote = |term: &str| format!("'{}'", term.replace('\\', r"\\").replace('\'', "''"));
    let text = text.to_ascii_lowercase();
    let chars = Vec::from_iter(text.chars());
    let whole = chars.windows(TERM_CHARS).map(|term| quote(&String::from_iter(term)));
    let prefix = (chars.len() < TERM_CHARS).then(|| format!("{}:*", quote(&text)));
    let within = namespace.map(|namespace| quote(&format!("NS{namespace}")));
    Vec::from_iter(whole.chain(prefix).chain(within)).join(" & ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_becomes_quoted_terms_and_a_short_one_a_prefix() {
        assert_eq!(terms_query(None, "ReSnet"), "'resne' & 'esnet'");
        assert_eq!(terms_query(Some("ml"), "7b"), "'7b':* & 'NSml'");
        assert_eq!(terms_query(None, r"'\ |a"), r"'''\\ |a'");
    }
}
