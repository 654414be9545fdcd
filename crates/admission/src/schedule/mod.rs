//! Who gets quota next, who gives way, and when the rest will start: pure functions of one pool.

mod cycle;
mod forecast;
mod pool;
mod preemption;
mod usage;
mod waitlist;

pub use cycle::{Decided, decide};
pub use forecast::forecast;
pub use pool::{Ask, Holder, Leaving, Line, Pool, Turn, Uid, Waiter};
pub use usage::Room;
