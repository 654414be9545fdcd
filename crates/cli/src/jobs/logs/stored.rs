//! The logs that history kept, for attempts and jobs whose pods have gone.

use anyhow::bail;
use slipway_client::{Job, Log, LogFilter};

use super::Args;
use super::lines::plain_lines;
use crate::connection::explain_server;
use crate::terminal;

const GAP: &str = "[... lines may be missing here ...]";
const NO_START: &str = "[... only the end of this log was kept ...]";

/// Prints the logs that the arguments choose, and returns whether there were any.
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
        let prefix = args.prefix(&job.name, &name, logs.len() == 1 && args.replica.is_some());
        for line in lines(log, args.tail) {
            terminal::print(&format!("{prefix}{line}"))?;
        }
        if let Some(url) = &log.url {
            terminal::note(&format!("{name}: the whole log is at {url}"));
        }
    }
    Ok(!logs.is_empty())
}

/// The first lines, a mark where some may be missing, and the last lines.
fn lines(log: &Log, tail: Option<u32>) -> Vec<String> {
    let gap = log.cut.then_some(if log.head.is_empty() { NO_START } else { GAP });
    let all = log.head.lines().chain(gap).chain(log.text.lines());
    let mut lines = Vec::from_iter(all.flat_map(plain_lines));
    lines.split_off(tail.map_or(0, |tail| lines.len().saturating_sub(tail as usize)))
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
        "history has no such log of {}: it keeps those of the leader and of some other containers, \
         and `slipway describe` lists the attempts",
        job.name
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_marked_wherever_it_shows() {
        let whole = Log { text: "y\n\x1b[1mz\n".into(), ..Log::default() };
        assert_eq!(lines(&whole, None), ["y", "z"]);
        let end = Log { cut: true, ..whole };
        assert_eq!(lines(&end, None), [NO_START, "y", "z"]);
        let both = Log { head: "a\n".into(), ..end };
        assert_eq!(lines(&both, None), ["a", GAP, "y", "z"]);
        assert_eq!(lines(&both, Some(2)), ["y", "z"]);
    }
}
