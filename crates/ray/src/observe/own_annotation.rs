//! Annotations in which a RayCluster holds all that a restart must know of it.

use jiff::Timestamp;

use crate::auth::Auth;
use crate::spec_hash::SpecHash;

/// The version of all of these, on the cluster and on what it owns. None means 1.
pub const FORMAT: &str = slipway_resources::ray::FORMAT_ANNOTATION;
pub const CURRENT_FORMAT: &str = "1";
/// How its nodes authenticate, unless its spec says.
pub const AUTH: &str = slipway_resources::ray::AUTH_ANNOTATION;
/// The name of its latest head pod, from which the next one's is made.
pub const HEAD: &str = slipway_resources::ray::HEAD_ANNOTATION;
/// The shape that it was made with. Its head pod carries one too.
pub const SPEC_HASH: &str = "slipway.dev/shape";
/// The counts and tolerations that it was last given.
pub const IN_PLACE_HASH: &str = "slipway.dev/tuning";
/// The Serve config that is meant for it.
pub const CONFIG: &str = "slipway.dev/serve-config";
/// The id of that config, once Ray has accepted it.
pub const ACCEPTED: &str = "slipway.dev/serve-config-accepted";
/// The last config before it that Ray accepted.
pub const FALLBACK: &str = "slipway.dev/serve-config-fallback";
/// When it lost its traffic.
pub const RETIRED: &str = "slipway.dev/retired-at";
pub const ALL: &[&str] =
    &[FORMAT, AUTH, HEAD, SPEC_HASH, IN_PLACE_HASH, CONFIG, ACCEPTED, FALLBACK, RETIRED];

/// Why the notes among these annotations cannot be read, if they cannot.
pub fn unreadable<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Option<Box<str>> {
    let is_readable = |key, text: &str| match key {
        FORMAT => text == CURRENT_FORMAT,
        AUTH => Auth::parse(text).is_some(),
        SPEC_HASH => SpecHash::parse(text).is_some(),
        RETIRED => text.parse::<Timestamp>().is_ok(),
        _ => true,
    };
    let is_bad =
        |key: &&&'static str| annotation(key).is_some_and(|text| !is_readable(**key, text));
    ALL.iter().find(is_bad).map(|key| unknown(key))
}

pub fn unknown(key: &str) -> Box<str> {
    format!("the annotation {key} holds what this version of Slipway does not know").into()
}
