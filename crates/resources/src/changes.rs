//! What it takes to suspend a job, to resume it, or to run it again.

use serde_json::{Map, Value, json};

use crate::kinds::{Group, JobKind, annotation};

/// On a job that runs another again: that one's UID.
pub const RERUN_OF: &str = "slipway.dev/rerun-of";
/// What history holds in place of a credential.
pub const REDACTED: &str = "REDACTED";
const GIT_SYNC: &str = "kubedl.io/git-sync-config";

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
    if let Some(place) = redaction(past) {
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

/// Where history took a credential out. Anywhere else, the word is the user's own.
fn redaction(past: &Value) -> Option<String> {
    let items = |list: &Value| list.as_array().map_or(0, Vec::len);
    let text = |pointer: &String| past.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let pointer = match past["kind"].as_str()? {
        "BentoRequest" => {
            let models = (0..items(&past["spec"]["models"])).map(|at| format!("/models/{at}"));
            let mut urls = models.chain([String::new()]).map(|at| format!("/spec{at}/downloadUrl"));
            urls.find(|url| text(url).ends_with(&format!("?{REDACTED}")))?
        }
        "RayService" => {
            let groups = 0..items(&past["spec"]["rayClusterConfig"]["workerGroupSpecs"]);
            let groups = groups.map(|at| format!("workerGroupSpecs/{at}"));
            (groups.chain(["headGroupSpec".to_owned()]))
                .map(|group| format!("{group}/rayStartParams/redis-password"))
                .chain(["gcsFaultToleranceOptions/redisPassword/value".to_owned()])
                .map(|field| format!("/spec/rayClusterConfig/{field}"))
                .find(|field| text(field) == REDACTED)?
        }
        _ => {
            let config = past["metadata"]["annotations"][GIT_SYNC].as_str()?;
            return lacks_git_password(config).then(|| GIT_SYNC.to_owned());
        }
    };
    Some(pointer[1..].replace('/', "."))
}

fn lacks_git_password(annotation: &str) -> bool {
    let Ok(Value::Object(config)) = serde_json::from_str(annotation) else {
        return annotation == REDACTED;
    };
    let is_password = |variable: &Value| {
        variable["name"].as_str().is_some_and(|name| name.ends_with("PASSWORD"))
            && variable["value"] == REDACTED
    };
    config.iter().any(|(key, value)| match (key.to_ascii_lowercase().as_str(), value) {
        ("password", value) => value == REDACTED,
        ("source", Value::String(url)) => url.contains(&format!("://{REDACTED}@")),
        ("envs", Value::Array(variables)) => variables.iter().any(is_password),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn only_a_credential_that_history_took_out_stops_a_rerun() {
        let again = |kind: &str, git_sync: &str, spec: Value| {
            let metadata = json!({"annotations": {GIT_SYNC: git_sync, "note": REDACTED}});
            rerun(&json!({"kind": kind, "metadata": metadata, "spec": spec}), "u")
        };
        let own = json!({"args": ["--mask", REDACTED], "downloadUrl": "https://a/REDACTED"});
        let config = r#"{"branch": "REDACTED", "envs": [{"name": "MASK", "value": "REDACTED"}]}"#;
        for kind in ["TFJob", "BentoRequest", "RayService"] {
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
        ] {
            assert!(again(kind, "", spec).unwrap_err().contains(place), "{place}");
        }
    }
}
