//! Per-replica state, encoded compactly enough that 10,000 replicas fit in a job's status.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// The most replicas that one job may have.
pub const MAX_REPLICAS: u32 = 10_000;

/// A set of replica indexes, written as `0-3,7`.
#[derive(Clone, Debug, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Indexes(BTreeSet<u32>);

impl Indexes {
    pub fn insert(&mut self, index: u32) {
        self.0.insert(index);
    }

    pub fn remove(&mut self, index: u32) {
        self.0.remove(&index);
    }

    pub fn contains(&self, index: u32) -> bool {
        self.0.contains(&index)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many of the indexes are under `end`.
    pub fn count_below(&self, end: u32) -> u32 {
        (self.0.len() - self.0.range(end..).count()) as u32
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indexes: Vec<u32> = self.0.iter().copied().collect();
        let runs = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Indexes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut indexes = BTreeSet::new();
        let mut next = 0;
        for run in text.split_terminator(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            let first = number(first)?;
            let last = number(last)?;
            if first < next || last < first || last >= MAX_REPLICAS {
                return Err(format!("{run:?} is not the next range of replica indexes"));
            }
            indexes.extend(first..=last);
            next = last + 1;
        }
        Ok(Self(indexes))
    }
}

/// A count for each replica, 0 unless set, written in index order as `0x500,2,1x30`.
#[derive(Clone, Debug, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Counts(Vec<u32>);

impl Counts {
    pub fn get(&self, index: u32) -> u32 {
        self.0.get(index as usize).copied().unwrap_or(0)
    }

    pub fn set(&mut self, index: u32, count: u32) {
        if self.get(index) == count {
            return;
        }
        let index = index as usize;
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = count;
        self.trim();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Equal counts must compare equal, however they were reached.
    fn trim(&mut self) {
        while self.0.last() == Some(&0) {
            self.0.pop();
        }
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(u32::eq).map(|run| match run.len() {
            1 => run[0].to_string(),
            length => format!("{}x{length}", run[0]),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

/// Low enough that the sum of two counts cannot overflow.
const MAX_COUNT: u32 = i32::MAX as u32;

impl FromStr for Counts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut counts = Self::default();
        for run in text.split_terminator(',') {
            let (count, length) = run.split_once('x').unwrap_or((run, "1"));
            let end = counts.0.len().saturating_add(number(length)? as usize);
            if end > MAX_REPLICAS as usize {
                return Err(format!("{run:?} passes {MAX_REPLICAS} replicas"));
            }
            let count = Some(number(count)?).filter(|count| *count <= MAX_COUNT);
            counts.0.resize(end, count.ok_or_else(|| format!("{run:?} passes {MAX_COUNT}"))?);
        }
        counts.trim();
        Ok(counts)
    }
}

fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{text:?} is not a number"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn runs_are_folded() {
        assert_eq!(Indexes([0, 1, 2, 3, 7].into()).to_string(), "0-3,7");
        assert_eq!(Counts(vec![0, 0, 0, 2, 1, 1]).to_string(), "0x3,2,1x2");
    }

    #[test]
    fn text_that_would_take_much_memory_is_refused() {
        assert!("0-4000000000".parse::<Indexes>().is_err());
        assert!("0-9999,0-9999".parse::<Indexes>().is_err());
        assert!("1x4000000000".parse::<Counts>().is_err());
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            #[test]
            fn both_survive_their_text(edits in prop::collection::vec((0..40_u32, 0..3_u32), 0..60)) {
    let mut indexes = Indexes::default();
    let mut counts = Counts::default();
                for (index, count) in edits {
                    indexes.insert(index);
                    counts.set(index, count);
                    prop_assert_eq!(counts.get(index), count);
                }
                prop_assert_eq!(indexes.to_string().parse(), Ok(indexes));
                prop_assert_eq!(counts.to_string().parse(), Ok(counts));
            }
        }
}
