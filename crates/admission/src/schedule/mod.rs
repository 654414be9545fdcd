//! Who gets quota next, who gives way, and when the rest will start: pure functions of one pool.

mod forecast;
mod pass;
mod pool;
mod room;
mod victims;
mod waitlist;

pub use forecast::forecast;
pub use pass::{Decided, decide};
pub use pool::{Ask, Holder, Leaving, Line, Pool, Turn, Uid, Waiter};
pub use room::Room;
