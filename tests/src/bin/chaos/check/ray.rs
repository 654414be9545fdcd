//! Checks Ray services, their clusters and their heads.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{
    Change, Evidence, NAME, OWNER, UID, Work, has_ended, is_deleting, present, ray_role, text,
};
use crate::load::ray::IMAGE;

const CLUSTER: &str = "ray.io/cluster";

/// The cluster that a serve Service sends requests to.
fn selected(service: &Value) -> Option<&str> {
    let is_stable = text(service, "/metadata/ownerReferences/0/kind") == "RayService";
    let selector = service["spec"]["selector"][CLUSTER].as_str();
    selector.filter(|_| is_stable && text(service, NAME).ends_with("-serve-svc"))
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    // A terminating head counts, since it may still write to the cluster's Redis.
    let mut heads = BTreeMap::<&str, &Value>::new();
    for change in evidence.pods.iter().filter(|pod| ray_role(&pod.object) == Some("head")) {
        let pod = &*change.object;
        let uid = text(&change.object, UID);
        let cluster = &pod["metadata"]["labels"][CLUSTER];
        if change.is_gone || has_ended(pod) {
            heads.remove(uid);
        } else if heads.insert(uid, cluster).is_none() {
            let count = heads.values().filter(|other| **other == cluster).count();
            findings.always(Guarantee::OneRayHead, count == 1, || {
                format!("{} was head number {count} of {cluster} at {}", text(pod, NAME), change.at)
            });
        }
    }

    let mut children = Vec::from_iter(&evidence.ray_children);
    children.sort_by_cached_key(|change| change.version());
    let mut traffic = BTreeMap::new();
    let mut clusters = BTreeMap::new();
    for Change { object, is_gone, at } in children {
        if let Some(cluster) = selected(object) {
            traffic.insert(text(object, OWNER), cluster);
        } else if object["kind"] == "RayCluster" {
            clusters.insert(text(object, NAME), !is_gone && !is_deleting(object));
        }
        let lost = traffic.values().find(|cluster| clusters.get(*cluster) == Some(&false));
        findings.always(Guarantee::TrafficHasACluster, lost.is_none(), || {
            format!("{lost:?} had the traffic at {at}, and was deleted")
        });
    }

    let children = present(&evidence.ray_children);
    for (uid, service) in evidence.submitted.iter().filter(|(_, it)| matches!(it.work, Work::Ray)) {
        let Some(last) = evidence.changes_of(uid).last() else { continue };
        let spec = &last.object["spec"];
        let status = &last.object["status"];
        let active = text(status, "/activeServiceStatus/rayClusterName");
        let own = children.iter().filter(|it| it["kind"] == "RayCluster" && text(it, OWNER) == uid);
        let own = Vec::from_iter(own.map(|it| (text(it, NAME), text(&it["spec"], IMAGE))));
        let runs = evidence.end.applications.get(active).and_then(Value::as_str);
        let serves = last.record()["phase"] == "Running"
            && own == [(active, text(&spec["rayClusterConfig"], IMAGE))]
            && traffic.get(&**uid) == Some(&active)
            && runs.is_some_and(|name| text(spec, "/serveConfigV2").contains(name));
        findings.eventually(Guarantee::RayServesLatestEdit, serves, || {
            format!("{} has {own:?} and runs {runs:?}: {status}", service.name)
        });
    }
}
