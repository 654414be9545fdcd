//! The annotations that Slipway writes on a RayCluster. They hold the state that must survive a
//! restart of the reconciler.

use jiff::Timestamp;

use crate::auth::Auth;
use crate::spec_hash::SpecHash;

/// The format version of these annotations, on the cluster and on what it owns. Absent means 1.
pub const FORMAT: &str = slipway_resources::ray::FORMAT_ANNOTATION;
pub const CURRENT_FORMAT: &str = "1";
/// How the cluster's nodes authenticate, unless its spec says.
pub const AUTH: &str = slipway_resources::ray::AUTH_ANNOTATION;
/// The name of the latest head pod. The next head's name is derived from it.
pub const HEAD: &str = slipway_resources::ray::HEAD_ANNOTATION;
/// The cluster's [`SpecHash`]. The head pod has this annotation too.
pub const SPEC_HASH: &str = "slipway.dev/shape";
/// The hash of the replica counts and tolerations that the service last gave the cluster.
pub const IN_PLACE_HASH: &str = "slipway.dev/tuning";
/// The Serve config that the cluster should run.
pub const CONFIG: &str = "slipway.dev/serve-config";
/// The id of [`CONFIG`], once Ray has accepted it.
pub const ACCEPTED: &str = "slipway.dev/serve-config-accepted";
/// The previous config that Ray accepted. A new head gets it if Ray rejects [`CONFIG`].
pub const FALLBACK: &str = "slipway.dev/serve-config-fallback";
/// When the service stopped sending traffic to the cluster.
pub const RETIRED: &str = "slipway.dev/retired-at";
/// On a head pod: its sidecar may submit the job.
pub const MAY_SUBMIT: &str = "slipway.dev/may-submit";
pub const ALL: &[&str] =
    &[FORMAT, AUTH, HEAD, SPEC_HASH, IN_PLACE_HASH, CONFIG, ACCEPTED, FALLBACK, RETIRED];

/// Why one of these annotations cannot be parsed, or `None` if all can.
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
