//! A queue's waiting jobs, in order and by size, so that a decision need not look at each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, btree_map};
use std::ops::Deref;
use std::sync::Arc;

use super::pool::{Choice, Turn, Waiter};

type InOrder = BTreeMap<Turn, Arc<Waiter>>;
/// All that a decision reads of a waiter: its choices, and the resources that a budget may count.
type Size = (Vec<Choice>, Vec<String>);

#[derive(Debug, Default)]
pub struct Waitlist {
    all: InOrder,
    by_size: HashMap<Size, InOrder>,
}

/// Goes through the waiters in order, and can leave out the rest of one size.
pub struct Walk<'a> {
    /// The first of each size, with that size's place in `sizes`.
    firsts: BinaryHeap<Reverse<(&'a Turn, usize)>>,
    sizes: Vec<(&'a Waiter, btree_map::Iter<'a, Turn, Arc<Waiter>>)>,
}

fn size_of(waiter: &Waiter) -> Size {
    (waiter.choices.clone(), waiter.demand.keys().cloned().collect())
}

impl Waitlist {
    pub fn insert(&mut self, turn: Turn, waiter: Waiter) {
        self.remove(&turn);
        let waiter = Arc::new(waiter);
        self.by_size.entry(size_of(&waiter)).or_default().insert(turn.clone(), waiter.clone());
        self.all.insert(turn, waiter);
    }

    pub fn remove(&mut self, turn: &Turn) {
        let Some(size) = self.all.remove(turn).map(|waiter| size_of(&waiter)) else { return };
        let alike = self.by_size.entry(size.clone()).or_default();
        alike.remove(turn);
        if alike.is_empty() {
            self.by_size.remove(&size);
        }
    }

    pub fn walk(&self) -> Walk<'_> {
        let mut walk = Walk { firsts: BinaryHeap::new(), sizes: Vec::new() };
        for mut alike in self.by_size.values().map(BTreeMap::iter) {
            let Some((turn, waiter)) = alike.next() else { continue };
            walk.firsts.push(Reverse((turn, walk.sizes.len())));
            walk.sizes.push((waiter, alike));
        }
        walk
    }
}

impl Deref for Waitlist {
    type Target = InOrder;

    fn deref(&self) -> &InOrder {
        &self.all
    }
}

impl<'a> Walk<'a> {
    /// The next turn, with a waiter of its size.
    pub fn peek(&self) -> Option<(&'a Turn, &'a Waiter)> {
        self.firsts.peek().map(|&Reverse((turn, size))| (turn, self.sizes[size].0))
    }

    pub fn advance(&mut self) {
        let Some(Reverse((_, size))) = self.firsts.pop() else { return };
        self.firsts.extend(self.sizes[size].1.next().map(|(turn, _)| Reverse((turn, size))));
    }

    pub fn skip_size(&mut self) {
        self.firsts.pop();
    }
}
