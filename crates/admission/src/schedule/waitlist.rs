//! A queue's waiting jobs, sorted and grouped, so that a cycle can skip all that are alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, btree_map};
use std::ops::Deref;
use std::sync::Arc;

use super::pool::{Assignment, SortKey, WaitingJob};

type SortedJobs = BTreeMap<SortKey, Arc<WaitingJob>>;

/// All that a cycle reads of a waiting job. Jobs of one class get the same result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct EquivalenceClass {
    assignments: Vec<Assignment>,
    /// The resources that a budget may count.
    resources: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Waitlist {
    all: SortedJobs,
    by_class: HashMap<EquivalenceClass, SortedJobs>,
}

/// Iterates over the waiting jobs in order, and can skip the rest of an equivalence class.
#[derive(Default)]
pub struct Cursor<'a> {
    /// The first job of each class, with that class's index in `classes`.
    heads: BinaryHeap<Reverse<(&'a SortKey, usize)>>,
    classes: Vec<(&'a WaitingJob, btree_map::Iter<'a, SortKey, Arc<WaitingJob>>)>,
}

fn class_of(waiter: &WaitingJob) -> EquivalenceClass {
    let resources = waiter.demand.keys().cloned().collect();
    EquivalenceClass { assignments: waiter.assignments.clone(), resources }
}

impl Waitlist {
    pub fn insert(&mut self, key: SortKey, waiter: WaitingJob) {
        self.remove(&key);
        let waiter = Arc::new(waiter);
        self.by_class.entry(class_of(&waiter)).or_default().insert(key.clone(), waiter.clone());
        self.all.insert(key, waiter);
    }

    pub fn remove(&mut self, key: &SortKey) {
        let Some(class) = self.all.remove(key).map(|waiter| class_of(&waiter)) else { return };
        let members = self.by_class.entry(class.clone()).or_default();
        members.remove(key);
        if members.is_empty() {
            self.by_class.remove(&class);
        }
    }

    pub fn cursor(&self) -> Cursor<'_> {
        let mut cursor = Cursor::default();
        for mut class in self.by_class.values().map(BTreeMap::iter) {
            let Some((key, waiter)) = class.next() else { continue };
            cursor.heads.push(Reverse((key, cursor.classes.len())));
            cursor.classes.push((waiter, class));
        }
        cursor
    }
}

impl Deref for Waitlist {
    type Target = SortedJobs;

    fn deref(&self) -> &SortedJobs {
        &self.all
    }
}

impl<'a> Cursor<'a> {
    /// The next job's key, with a representative of its class.
    pub fn peek(&self) -> Option<(&'a SortKey, &'a WaitingJob)> {
        self.heads.peek().map(|&Reverse((key, class))| (key, self.classes[class].0))
    }

    pub fn advance(&mut self) {
        let Some(Reverse((_, class))) = self.heads.pop() else { return };
        self.heads.extend(self.classes[class].1.next().map(|(key, _)| Reverse((key, class))));
    }

    pub fn skip_class(&mut self) {
        self.heads.pop();
    }
}
