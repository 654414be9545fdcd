//! Real BentoML, and builders with settings of their own.

mod operator;
mod real;
mod stand_ins;
