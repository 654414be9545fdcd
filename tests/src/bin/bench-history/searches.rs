//! Searches for rare, absent and common parts of the names that `load.sql` gives.

use anyhow::{Result, ensure};
use sqlx::PgPool;

use crate::TEAM;
use crate::reading::Case;

pub async fn cases(database: &PgPool) -> Result<Vec<Case>> {
    let one = "SELECT name FROM jobs WHERE name LIKE 'llama%' ORDER BY uid LIMIT 1";
    let one: String = sqlx::query_scalar(one).fetch_one(database).await?;
    let own = format!("&namespace={TEAM}");
    let mut cases = Vec::new();
    for (what, text, rest) in [
        ("one job's whole name", &*one, ""),
        ("one job's random ending", &one[one.len() - 5..], ""),
        ("30 old jobs", "YOLO", ""),
        ("30 old jobs, by two characters", "yo", ""),
        ("30 old jobs, by one character", "y", ""),
        ("30 old jobs, by name", "yolo", "&sort=name"),
        ("30 old jobs, by finish", "yolo", "&sort=finished"),
        ("30 old jobs, as a tenant", "yolo", &own),
        ("nothing", "alexnet", ""),
        ("nothing, by two characters", "uu", ""),
        ("nothing, by one character", "_", ""),
        ("nothing, though its words are common", "train-eval", ""),
        ("one name in 100", "mistral-pretrain", ""),
        ("one name in 15", "whisper", ""),
        ("most names", "train", ""),
        ("most names, by two characters", "ai", ""),
        ("most names, by one character", "a", ""),
        ("most names, by finish", "train", "&sort=finished"),
        ("most names, that failed", "train", "&phase=Failed"),
        ("most names, with a label", "train", "&labelSelector=app=app-4"),
        ("most names, as a tenant", "train", &own),
    ] {
        let exists = "SELECT EXISTS (SELECT FROM jobs WHERE strpos(name, lower($1)) > 0)";
        let exists: bool = sqlx::query_scalar(exists).bind(text).fetch_one(database).await?;
        ensure!(exists != what.starts_with("nothing"), "{text} does not find {what}");
        cases.push((format!("a search for {what}"), vec![format!("jobs?search={text}{rest}")]));
    }
    Ok(cases)
}
