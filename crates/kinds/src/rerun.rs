//! Turns a manifest from history into one that runs the same work again.

use serde_json::{Value, json};
use slipway_resources::changes::{REDACTED, RERUN_OF};
use slipway_resources::kinds::annotation;

use crate::descriptor::Descriptor;

pub(crate) fn manifest(kind: &dyn Descriptor, past: &Value, uid: &str) -> Result<Value, String> {
    if let Some(field) = kind.redacted_field(past) {
        return Err(format!(
            "History has {REDACTED} in place of a credential in {field}. Submit the job's own file."
        ));
    }
    let copy = |field: &str| past["metadata"][field].as_object().cloned().unwrap_or_default();
    let mut labels = copy("labels");
    labels.insert(RERUN_OF.to_owned(), uid.into());
    let mut annotations = copy("annotations");
    for key in kind.properties().state_annotations.iter().chain(&[annotation::SUSPEND]) {
        annotations.remove(*key);
    }
    let mut spec = past["spec"].clone();
    for parent in ["", "/runPolicy"] {
        spec.pointer_mut(parent).and_then(Value::as_object_mut).map(|map| map.remove("suspend"));
    }
    for field in kind.fields_of_one_run() {
        spec.as_object_mut().map(|spec| spec.remove(*field));
    }
    Ok(json!({
        "apiVersion": past["apiVersion"],
        "kind": past["kind"],
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": spec,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::training::GIT_SYNC;

    fn rerun(past: &Value, uid: &str) -> Result<Value, String> {
        Kind::all().find(|kind| past["kind"] == kind.name()).unwrap().rerun_manifest(past, uid)
    }

    #[test]
    fn a_rerun_keeps_the_work_and_drops_the_past() {
        let past = json!({
            "apiVersion": "kubeflow.org/v1", "kind": "TFJob",
            "metadata": {
                "name": "a", "uid": "u", "resourceVersion": "7", "ownerReferences": [{}],
                "labels": {"team": "x"}, "annotations": {annotation::SUSPEND: "true", "note": "n"},
            },
            "spec": {"runPolicy": {"suspend": true, "backoffLimit": 1}},
        });
        let again = rerun(&past, "u").unwrap();
        let metadata =
            json!({"labels": {"team": "x", RERUN_OF: "u"}, "annotations": {"note": "n"}});
        assert_eq!(again["metadata"], metadata);
        assert_eq!(again["spec"], json!({"runPolicy": {"backoffLimit": 1}}));
    }

    #[test]
    fn a_rerun_of_a_ray_cluster_does_not_inherit_how_the_last_one_authenticated() {
        let annotations =
            json!({"slipway.dev/auth": "none", "slipway.dev/keep-redis-keys": "true"});
        let past = json!({"kind": "RayCluster", "metadata": {"annotations": annotations}});
        let again = rerun(&past, "u").unwrap();
        assert_eq!(
            again["metadata"]["annotations"],
            json!({"slipway.dev/keep-redis-keys": "true"})
        );
    }

    #[test]
    fn only_a_credential_that_history_took_out_stops_a_rerun() {
        let again = |kind: &str, git_sync: &str, spec: Value| {
            let metadata = json!({"annotations": {GIT_SYNC: git_sync, "note": REDACTED}});
            rerun(&json!({"kind": kind, "metadata": metadata, "spec": spec}), "u")
        };
        let own = json!({"args": ["--mask", REDACTED], "downloadUrl": "https://a/REDACTED"});
        let config = r#"{"branch": "REDACTED", "envs": [{"name": "MASK", "value": "REDACTED"}]}"#;
        for kind in ["TFJob", "BentoRequest", "RayService", "RayCluster"] {
            assert_eq!(again(kind, config, own.clone()).unwrap()["spec"], own);
        }
        for config in [
            REDACTED,
            r#"{"Password": "REDACTED"}"#,
            r#"{"source": "https://REDACTED@host/a.git"}"#,
            r#"{"envs": [{"name": "GIT_SYNC_PASSWORD", "value": "REDACTED"}]}"#,
        ] {
            assert!(again("TFJob", config, json!({})).unwrap_err().contains(GIT_SYNC), "{config}");
        }
        let url = json!({"downloadUrl": "https://a/b?REDACTED"});
        let group = json!({"rayStartParams": {"redis-password": REDACTED}});
        let ray = |config: Value| json!({"rayClusterConfig": config});
        let store = json!({"redisPassword": {"value": REDACTED}});
        for (kind, spec, place) in [
            ("BentoRequest", url.clone(), "spec.downloadUrl"),
            ("BentoRequest", json!({"models": [{}, url]}), "spec.models.1.downloadUrl"),
            ("RayService", ray(json!({"headGroupSpec": group})), "headGroupSpec"),
            ("RayService", ray(json!({"workerGroupSpecs": [{}, group]})), "workerGroupSpecs.1"),
            ("RayService", ray(json!({"gcsFaultToleranceOptions": store})), "redisPassword"),
            ("RayCluster", json!({"headGroupSpec": group}), "in spec.headGroupSpec"),
        ] {
            assert!(again(kind, "", spec).unwrap_err().contains(place), "{place}");
        }
    }
}
