//! Which of many failed attempts ended a job. When one rank dies, its peers follow with errors of
//! their own, and earlier failures may have done no harm.

use jiff::SignedDuration;
use slipway_resources::lifecycle::{Attempt, Outcome};

/// Kubernetes gives times in whole seconds, each by its own node's clock, so failures this close
/// together have no known order.
pub(super) const SAME_MOMENT: SignedDuration = SignedDuration::from_secs(2);
/// Ranks that fall together end within this time of each other.
pub(super) const ONE_FALL: SignedDuration = SignedDuration::from_secs(30);

/// How Gloo, NCCL, PyTorch's store, gRPC, JAX and MPI say that a peer has gone, in lower case.
const LOST_PEER: &[&str] = &[
    "closed by peer",
    "reset by peer",
    "closed by remote peer",
    "broken pipe",
    "socket closed",
    "connection was likely closed",
    "ncclremoteerror",
    "remote process exited",
    "collective operation timeout",
    "another task died",
    "other tasks failed",
    "coordination service",
    "mpi_err_proc_failed",
];

/// The failure to blame. `message` is that of the job's failure, or empty.
pub fn culprit<'a>(message: &str, attempts: &[&'a Attempt]) -> Option<&'a Attempt> {
    let named = named_failure(message, attempts);
    let last = named.or_else(|| attempts.iter().copied().max_by_key(|it| it.finished_at))?;
    let reach = match (named.is_some(), lost_peer(last)) {
        // The job went on after whatever came before the failure that it names.
        (true, false) => SAME_MOMENT,
        // A collective operation can take many minutes to time out.
        (false, true) => SignedDuration::MAX,
        _ => ONE_FALL,
    };
    let fell_with_it = |other: &&Attempt| {
        let restarted = last.started_at.unwrap_or(last.finished_at) >= other.finished_at;
        let is_earlier_run = other.number < last.number && restarted;
        let lead = last.finished_at.duration_since(other.finished_at);
        !is_earlier_run && (-ONE_FALL..=reach).contains(&lead)
    };
    first_to_fall(&Vec::from_iter(attempts.iter().copied().filter(fell_with_it)), named)
}

/// The last failure of the first pod that a job's message names.
pub fn named_failure<'a>(message: &str, attempts: &[&'a Attempt]) -> Option<&'a Attempt> {
    // What follows a colon is the container's output, which may name its peers.
    message.split(':').next()?.split([' ', ',']).find_map(|word| {
        let of_pod = attempts.iter().copied().filter(|it| it.pod == word.trim_end_matches('.'));
        of_pod.filter(|it| it.outcome == Outcome::Failed).max_by_key(|it| it.number)
    })
}

/// Of attempts that ended together, the one that brought down the rest. Among equals that is
/// `named`, since whoever named it had more to go by than whole seconds.
pub fn first_to_fall<'a>(attempts: &[&'a Attempt], named: Option<&Attempt>) -> Option<&'a Attempt> {
    let have_all_lost_peers = attempts.iter().all(|it| lost_peer(it));
    let suspects = attempts.iter().copied().filter(|it| have_all_lost_peers || !lost_peer(it));
    let suspects = Vec::from_iter(suspects);
    let earliest = suspects.iter().map(|it| it.finished_at).min()?;
    let is_early = |it: &&Attempt| it.finished_at.duration_since(earliest) <= SAME_MOMENT;
    suspects.into_iter().filter(is_early).min_by_key(|it| {
        let place = (&it.role, it.index, it.number);
        let manner = (!is_explained(it), it.exit_code.is_none(), !was_killed(it));
        (manner, Some(*it) != named, it.finished_at, place)
    })
}

/// Kubernetes says why it ended, and that is no peer's doing.
fn is_explained(attempt: &Attempt) -> bool {
    super::blame(attempt).is_some_and(|category| category != super::CauseCategory::Program)
}

/// Peers that lose their connection exit by themselves, or abort with 134.
fn was_killed(attempt: &Attempt) -> bool {
    attempt.exit_code.is_some_and(|code| code > 128 && code != 134)
}

pub(crate) fn lost_peer(attempt: &Attempt) -> bool {
    let words = attempt.message.to_ascii_lowercase();
    let says_so = LOST_PEER.iter().any(|phrase| words.contains(phrase));
    !is_explained(attempt) && (says_so || attempt.message == crate::output::LOST_A_PEER)
}
