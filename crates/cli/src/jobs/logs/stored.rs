//! The log tails that history kept, for attempts and jobs whose pods have gone.

use anyhow::bail;
use slipway_client::{Job, Log, LogFilter};

use super::Args;
use crate::connection::explain_server;
use crate::terminal;

/// Prints the tails that the arguments choose, and returns whether there were any.
pub async fn print(args: &Args, job: &Job) -> anyhow::Result<bool> {
    if args.timestamps {
        bail!("history keeps no times with its logs; leave out --timestamps");
    }
    let (server, _) = args.connection.server().await?;
    let mut filter = LogFilter::default();
    filter.replica = args.replica.clone();
    filter.container = args.container.clone();
    filter.attempt = args.attempt;
    let logs = server.logs(&job.uid, &filter).await.map_err(explain_server)?;
    for log in &logs {
        let name = name(log, &logs);
        let prefix = if logs.len() == 1 && args.replica.is_some() {
            String::new()
        } else {
            format!("[{name}] ")
        };
        let lines = Vec::from_iter(log.text.lines());
        let shown = args.tail.map_or(lines.len(), |tail| lines.len().min(tail as usize));
        if log.cut && shown == lines.len() {
            terminal::note(&format!("{name}: only the end of this log was kept"));
        }
        for line in &lines[lines.len() - shown..] {
            terminal::print(&format!("{prefix}{line}"))?;
        }
    }
    Ok(!logs.is_empty())
}

/// The replica, with its attempt and container where `all` has others.
fn name(log: &Log, all: &[Log]) -> String {
    let mut name = format!("{}-{}", log.role.to_lowercase(), log.index);
    let same_replica = all.iter().filter(|other| other.pod == log.pod);
    if same_replica.clone().any(|other| other.attempt != log.attempt) {
        name += &format!(" attempt {}", log.attempt);
    }
    if same_replica.clone().any(|other| other.container != log.container) {
        name += &format!(" {}", log.container);
    }
    name
}

pub fn not_stored_message(job: &Job) -> String {
    format!(
        "history has no such log of {}: it keeps those of failed containers and of the leader, \
         and `slipway describe` lists the attempts",
        job.name
    )
}
