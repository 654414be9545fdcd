//! What it takes to suspend a job, to resume it, or to run it again.

use serde_json::{Map, Value, json};

use crate::kinds::{Group, JobKind, annotation};

/// On a job that runs another again: that one's UID.
pub const RERUN_OF: &str = "slipway.dev/rerun-of";
/// What history holds in place of a credential.
pub const REDACTED: &str = "REDACTED";

/// A merge patch that suspends or resumes, for a kind that can be.
pub fn suspension(api_version: &str, kind: &str, suspend: bool) -> Option<Value> {
    if (api_version, kind) == (crate::ray::API_VERSION, "RayService") {
        return Some(json!({"spec": {"suspend": suspend}}));
    }
    let annotations = |value: Option<&str>| json!({"annotations": {annotation::SUSPEND: value}});
    Some(match JobKind::find(api_version, kind)?.group {
        Group::KubeDl => json!({"metadata": annotations(suspend.then_some("true"))}),
        // The annotation holds a job of either group, so it must not outlast a resume.
        Group::Kubeflow => {
            json!({"metadata": annotations(None), "spec": {"runPolicy": {"suspend": suspend}}})
        }
    })
}

/// A new object like the one in history: not suspended, with no owner, and with no name yet.
pub fn rerun(past: &Value, uid: &str) -> Result<Value, String> {
    let copy = |field: &str| past["metadata"][field].as_object().cloned().unwrap_or_else(Map::new);
    let (mut labels, mut annotations) = (copy("labels"), copy("annotations"));
    let mut spec = past["spec"].clone();
    let is_redacted = |value: &Value| value.to_string().contains(REDACTED);
    let secret = annotations.iter().find(|(_, value)| is_redacted(value)).map(|(key, _)| &**key);
    if let Some(place) = secret.or(is_redacted(&spec).then_some("spec")) {
        return Err(format!(
            "History has {REDACTED} in place of a credential in {place}. Submit the job's own file."
        ));
    }
    labels.insert(RERUN_OF.to_owned(), uid.into());
    annotations.remove(annotation::SUSPEND);
    for holder in ["", "/runPolicy"] {
        spec.pointer_mut(holder).and_then(Value::as_object_mut).map(|map| map.remove("suspend"));
    }
    let metadata = json!({"labels": labels, "annotations": annotations});
    Ok(
        json!({"apiVersion": past["apiVersion"], "kind": past["kind"], "metadata": metadata, "spec": spec}),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rerun_keeps_the_work_and_drops_the_past() {
        let mut past = json!({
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

        past["metadata"]["annotations"]["git"] = r#"{"password": "REDACTED"}"#.into();
        assert!(rerun(&past, "u").unwrap_err().contains("credential in git"));
    }
}
