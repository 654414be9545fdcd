//! The snapshot that decisions are made from: queues that share quota, and the jobs in them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use slipway_reconcile::QueueView;
use slipway_resources::demand::Resources;
use slipway_resources::quantity::Quantity;
use slipway_resources::queue::{Budget, QueueState};
use slipway_resources::text::head;

use super::waitlist::Waitlist;

const MAX_REFUSAL_BYTES: usize = 2048;

pub type Uid = Arc<str>;
/// Amounts in billionths, each with the position of its [`Dimension`]. None is zero.
pub type Needs = Vec<(usize, i128)>;

/// A queue that is in no pool is a pool by itself.
#[derive(Debug, Default)]
pub struct Pool {
    pub dimensions: Vec<Dimension>,
    /// By dimension: what all the queues together offer each other.
    pub lent: Vec<i128>,
    pub lines: Vec<Line>,
}

/// Something that has a quota.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dimension {
    pub resource: String,
    pub flavor: Option<String>,
}

/// One queue and its jobs.
#[derive(Debug, Default)]
pub struct Line {
    pub queue: Arc<QueueView>,
    /// The dimensions that it has a quota for.
    pub limited: Vec<usize>,
    /// By dimension.
    pub bounds: Vec<Bound>,
    pub waiting: Waitlist,
    pub holding: BTreeMap<Uid, Holder>,
    pub spent: Vec<Budget>,
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Bound {
    pub quota: Quantity,
    /// The part of the quota that is never lent.
    pub private: i128,
    /// The most that it could use, with everything that may be borrowed.
    pub ceiling: i128,
}

/// What one pass leaves for the next. Losing it costs time, and breaks no guarantee.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// These fit once the jobs that are stopping have gone, and that quota is theirs.
    pub promised: BTreeSet<Turn>,
    /// When each waiter first stood at the front without fitting.
    pub front_since: BTreeMap<Turn, Timestamp>,
    /// The first waiter that is held up by a job which should have stopped, with that job.
    pub blocked: Option<(Uid, Uid)>,
}

/// A job's place in its queue. It is the same after a preemption.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub priority: Reverse<i32>,
    pub created: Timestamp,
    pub first_request: u64,
    pub uid: Uid,
}

#[derive(Debug, Default)]
pub struct Waiter {
    /// The whole job, including what it already holds.
    pub demand: Resources,
    /// Best first.
    pub choices: Vec<Choice>,
    /// Why there are none.
    pub misfit: Option<String>,
}

/// One way to admit a job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    pub flavor: Option<String>,
    /// Beyond what it holds.
    pub needs: Needs,
    pub whole: Needs,
}

/// A request, in the terms of its job.
pub struct Ask<'a> {
    pub whole: Resources,
    pub more: Resources,
    pub node_selector: &'a [(String, String)],
    /// A job that grows keeps its flavor.
    pub flavor: Option<&'a str>,
}

#[derive(Debug)]
pub struct Holder {
    pub uid: Uid,
    pub priority: i32,
    pub since: Timestamp,
    pub needs: Needs,
    /// The job has ended, and these are pods that it left running.
    pub is_finished: bool,
    /// It is never preempted.
    pub is_protected: bool,
    pub leaving: Option<Leaving>,
}

/// The job has been told to stop, or is stopping.
#[derive(Clone, Copy, Debug)]
pub struct Leaving {
    /// From then on nobody counts on its quota.
    pub overdue_at: Timestamp,
    /// Its reconciler knows.
    pub is_heard: bool,
}

impl Pool {
    pub fn new(queues: Vec<Arc<QueueView>>) -> Self {
        let mut pool = Self::default();
        for queue in queues {
            let line = pool.add_dimensions(queue);
            pool.lines.push(line);
        }
        for line in &mut pool.lines {
            line.bounds.resize(pool.dimensions.len(), Bound::default());
            for (bound, lent) in line.bounds.iter_mut().zip(&pool.lent) {
                bound.ceiling = bound.ceiling.min(bound.private + lent);
            }
        }
        pool
    }

    fn add_dimensions(&mut self, queue: Arc<QueueView>) -> Line {
        let mut line = Line { queue: queue.clone(), ..Line::default() };
        let flavors = queue.spec.flavors.iter().map(|it| (Some(&it.placement.name), &it.limits));
        for (flavor, limits) in [(None, &queue.spec.limits)].into_iter().chain(flavors) {
            for (resource, quota) in &limits.quota {
                let quota = bounded(*quota);
                let dimension = Dimension { resource: resource.clone(), flavor: flavor.cloned() };
                let known = self.dimensions.iter().position(|known| *known == dimension);
                let at = known.unwrap_or_else(|| {
                    self.dimensions.push(dimension);
                    self.lent.push(0);
                    self.lent.len() - 1
                });
                let lent = limits.lending_limit.get(resource).map_or(quota, |it| quota.min(*it));
                let most = limits.borrowing_limit.get(resource).map(|it| (quota + *it).nanos());
                let (private, ceiling) = (quota.nanos() - lent.nanos(), most.unwrap_or(i128::MAX));
                self.lent[at] += lent.nanos();
                line.bounds.resize(self.lent.len(), Bound::default());
                line.bounds[at] = Bound { quota, private, ceiling };
                line.limited.push(at);
            }
        }
        line
    }

    /// The resource's dimension under `flavor`. The error holds that of another flavor, if this one
    /// has none of it. `None` if the queue does not limit the resource.
    fn dimension(
        &self,
        line: usize,
        resource: &str,
        flavor: Option<&str>,
    ) -> Option<Result<usize, usize>> {
        let limited = self.lines[line].limited.iter().copied();
        let mut all = limited.filter(|at| self.dimensions[*at].resource == resource);
        let first = all.clone().next()?;
        let suits = |at: &usize| {
            self.dimensions[*at].flavor.as_deref().is_none_or(|own| Some(own) == flavor)
        };
        Some(all.find(suits).ok_or(first))
    }

    /// What has no flavor of this queue counts against its first.
    pub fn needs(&self, line: usize, resources: &Resources, flavor: Option<&str>) -> Needs {
        let need = |(resource, amount): (&String, &Quantity)| {
            let (Ok(at) | Err(at)) = self.dimension(line, resource, flavor)?;
            Some((at, bounded(*amount).nanos()))
        };
        resources.iter().filter_map(need).collect()
    }

    pub fn waiter(&self, line: usize, ask: Ask) -> Waiter {
        let flavors = self.lines[line].queue.spec.flavors_for(&ask.whole, ask.node_selector);
        let flavors = flavors.into_iter().map(|flavor| flavor.map(|flavor| flavor.name.as_str()));
        let (mut choices, mut faults) = (Vec::new(), Vec::new());
        for flavor in flavors.filter(|it| it.zip(ask.flavor).is_none_or(|(it, held)| it == held)) {
            match self.excess(line, &ask.whole, flavor) {
                Some(fault) => faults.push(fault),
                None => choices.push(Choice {
                    flavor: flavor.map(str::to_owned),
                    needs: self.needs(line, &ask.more, flavor),
                    whole: self.needs(line, &ask.whole, flavor),
                }),
            }
        }
        let misfit = choices.is_empty().then(|| match faults.is_empty() {
            true => "no flavor suits its node selectors".to_owned(),
            false => faults.join(", or "),
        });
        Waiter { demand: ask.whole, choices, misfit }
    }

    /// What the job needs more of than the queue could ever give.
    fn excess(&self, line: usize, demand: &Resources, flavor: Option<&str>) -> Option<String> {
        demand.iter().find_map(|(resource, amount)| {
            let Ok(at) = self.dimension(line, resource, flavor)? else {
                return Some(format!("needs {resource}; flavor {} has none", flavor?));
            };
            let (most, what) = (self.lines[line].bounds[at].ceiling, &self.dimensions[at]);
            let show = || self.lines[line].amount(at, most);
            (amount.nanos() > most).then(|| format!("needs {amount} {what}; at most {}", show()))
        })
    }
}

/// No real amount comes near this, and sums of such amounts cannot overflow.
fn bounded(amount: Quantity) -> Quantity {
    amount.with_nanos(amount.nanos().min(1 << 100))
}

impl Line {
    pub fn name(&self) -> &str {
        &self.queue.meta.name
    }

    pub fn state(&self) -> QueueState {
        match &self.queue.refusal {
            Some(_) => QueueState::Invalid,
            None if self.queue.spec.paused => QueueState::Paused,
            None => QueueState::Active,
        }
    }

    /// Why the queue is invalid, in few enough words for each of its jobs to be told.
    pub fn refusal(&self) -> Option<String> {
        self.queue.refusal.as_ref().map(|refusal| head(refusal, MAX_REFUSAL_BYTES))
    }

    /// In the style in which the quota was written.
    pub fn amount(&self, dimension: usize, nanos: i128) -> Quantity {
        self.bounds[dimension].quota.with_nanos(nanos)
    }

    pub fn capped(&self, priority: i32) -> i32 {
        self.queue.spec.max_priority.map_or(priority, |cap| priority.min(cap))
    }

    /// The spent budget that rules a choice out.
    pub fn barrier(&self, waiter: &Waiter, choice: &Choice) -> Option<&Budget> {
        let flavor = choice.flavor.as_deref();
        self.spent.iter().find(|budget| budget.share_of(&waiter.demand, flavor).is_some())
    }

    /// The choices that no spent budget rules out.
    pub fn open_choices<'a>(
        &'a self,
        waiter: &'a Waiter,
    ) -> impl Iterator<Item = &'a Choice> + Clone {
        waiter.choices.iter().filter(move |choice| self.barrier(waiter, choice).is_none())
    }
}

impl Holder {
    pub fn amount(&self, dimension: usize) -> i128 {
        self.needs.iter().find(|(at, _)| *at == dimension).map_or(0, |(_, amount)| *amount)
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.flavor {
            Some(flavor) => write!(f, "{} of flavor {flavor}", self.resource),
            None => f.write_str(&self.resource),
        }
    }
}
