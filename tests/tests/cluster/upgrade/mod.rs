//! The present build takes over from an earlier release, with work of each kind under way.

mod readers;
mod record;
mod release;
mod slow;
mod work;
