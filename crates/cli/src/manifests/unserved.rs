//! Finds work that is meant for Slipway, but in a kind or version that it does not serve. If it
//! were applied like any other object, it would wait for ever for a controller.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use slipway_resources::problem::{Path, Problems, near_miss};
use slipway_resources::queue;

/// The `apiVersion` and `kind` of every CRD.
static SERVED: LazyLock<BTreeSet<(String, String)>> = LazyLock::new(|| {
    let mut served = BTreeSet::new();
    for spec in slipway_kinds::crds().into_iter().map(|crd| crd.spec) {
        for version in spec.versions.iter().filter(|version| version.served) {
            served.insert((format!("{}/{}", spec.group, version.name), spec.names.kind.clone()));
        }
    }
    served
});

fn same_group(a: &str, b: &str) -> bool {
    let group = |text: &str| text.split('/').next().unwrap_or_default().trim().to_lowercase();
    group(a) == group(b)
}

/// Checks an object whose `apiVersion` and `kind` match none of Slipway's CRDs.
pub fn check(api_version: &str, kind: &str, problems: &mut Problems) {
    let served = || SERVED.iter().map(|(version, kind)| (version.as_str(), kind.as_str()));
    // Other projects have a Queue or a Notification of their own.
    let may_be_meant =
        |version| same_group(version, api_version) || !same_group(version, queue::API_VERSION);
    let same_kind = served().filter(|&(version, known)| known == kind && may_be_meant(version));
    let versions = Vec::from_iter(same_kind.map(|(version, _)| version));
    if !versions.is_empty() {
        let message =
            format!("Slipway runs {kind} as {}, not as {api_version}", versions.join(" or "));
        return problems.error(Path::of(["apiVersion"]), message);
    }
    let in_group = served().filter(|(version, _)| same_group(version, api_version));
    let (versions, kinds): (BTreeSet<_>, BTreeSet<_>) = in_group.unzip();
    let message = match near_miss(kind, kinds.iter().copied()) {
        _ if kinds.is_empty() => return,
        Some(meant) => format!("{api_version} has no kind {kind:?}; did you mean {meant:?}?"),
        None => format!(
            "Slipway does not serve {kind:?}. In {} it serves {}. \
             If another controller runs this, apply it with kubectl",
            Vec::from_iter(versions).join(" and "),
            Vec::from_iter(kinds).join(", ")
        ),
    };
    problems.error(Path::of(["kind"]), message);
}
