//! A seeded mutation fuzzer for Slipway's parsers.
//!
//! A parser returns whether it accepted its input. It must not panic, and must accept every
//! original. It must also accept some mutated inputs and refuse others, or the run has tested
//! little.

mod cap;
mod text;
mod value;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use serde_json::Value;

pub use self::cap::capped;
pub use self::value::damage;

const ROUNDS: u64 = 2000;

/// Mutates characters, whatever the syntax.
pub fn texts(originals: &[&str], read: impl Fn(&str) -> bool) {
    let originals = Vec::from_iter(originals.iter().map(|&text| text.to_owned()));
    run(&originals, text::damage, |_, damaged| read(damaged));
}

/// Mutates the fields of well-formed JSON.
pub fn values(originals: &[Value], read: impl Fn(&Value) -> bool) {
    run(originals, damage, |_, damaged| read(damaged));
}

/// `read` is given an original and its mutated copy. `SLIPWAY_FUZZ_ROUNDS` makes a run longer.
pub fn run<T: Clone + Debug>(
    originals: &[T],
    damage: impl Fn(&mut T, &mut Rng),
    read: impl Fn(&T, &T) -> bool,
) {
    for original in originals {
        assert!(read(original, original), "an original is refused: {original:?}");
    }
    let rounds = std::env::var("SLIPWAY_FUZZ_ROUNDS")
        .map_or(ROUNDS, |text| text.parse().expect("SLIPWAY_FUZZ_ROUNDS is a number"));
    let is_accepted = |&seed: &u64| {
        let mut random = Rng::with_seed(seed);
        let original = random.choice(originals).expect("there is an original");
        let mut damaged = original.clone();
        (0..random.u8(1..=3)).for_each(|_| damage(&mut damaged, &mut random));
        catch_unwind(AssertUnwindSafe(|| read(original, &damaged)))
            .unwrap_or_else(|_| panic!("seed {seed}: {damaged:?}"))
    };
    let accepted = (0..rounds).filter(is_accepted).count() as u64;
    assert!((rounds / 100..rounds * 99 / 100).contains(&accepted), "{accepted} were accepted");
}
