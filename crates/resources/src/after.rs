//! `slipway.dev/after`: work that starts only when other work has succeeded.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use k8s_openapi::api::batch::v1::Job;
use kube::core::ApiResource;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::kinds::{JOB_KINDS, JobKind};
use crate::problem::{Path, Problems};
use crate::text::head;
use crate::{bento, ray};

/// The annotation. Its value is `NAME` or `KIND/NAME`.
pub const AFTER: &str = "slipway.dev/after";

/// The work that other work came after, in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Predecessor {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
}

/// What the annotation names.
#[derive(Clone, Debug, PartialEq)]
pub struct After {
    pub name: String,
    /// The kinds that the work may be of.
    pub kinds: Vec<&'static ApiResource>,
    /// The annotation has a `KIND`.
    pub is_qualified: bool,
}

/// Every kind whose work can succeed.
pub static KINDS: LazyLock<Vec<ApiResource>> = LazyLock::new(|| {
    let others = [ray::job_resource(), bento::request_resource(), ApiResource::erase::<Job>(&())];
    JOB_KINDS.iter().map(JobKind::api_resource).chain(others).collect()
});

impl FromStr for After {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').map_or((None, text), |(it, name)| (Some(it), name));
        if !ray::is_object_name(name) {
            return Err(format!("{:?} is not NAME or KIND/NAME", head(text, 100)));
        }
        let kinds = Vec::from_iter(KINDS.iter().filter(|resource| match kind {
            Some(kind) => is_named(resource, kind),
            // Other operators give a Job the name of the work that it is a part of.
            None => resource.group != "batch",
        }));
        if kinds.is_empty() {
            return Err(format!(
                "{:?} is not a kind that can succeed: name a training job, a RayJob, a \
                 BentoRequest or a Job",
                head(kind.unwrap_or_default(), 100)
            ));
        }
        Ok(Self { name: name.to_owned(), kinds, is_qualified: kind.is_some() })
    }
}

/// As kubectl takes a kind: `PyTorchJob`, `pytorchjobs` or `pytorchjobs.kubeflow.org`.
fn is_named(resource: &ApiResource, text: &str) -> bool {
    let (name, group) = text.split_once('.').unwrap_or((text, &resource.group));
    group == resource.group
        && [&resource.kind, &resource.plural].iter().any(|it| it.eq_ignore_ascii_case(name))
}

impl After {
    pub fn names(&self, work: &Predecessor) -> bool {
        self.matches(&work.api_version, &work.kind, &work.name)
    }

    pub fn matches(&self, api_version: &str, kind: &str, name: &str) -> bool {
        self.name == name
            && self.kinds.iter().any(|it| it.api_version == api_version && it.kind == kind)
    }

    fn names_object(&self, object: &Value) -> bool {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        self.matches(text("/apiVersion"), text("/kind"), text("/metadata/name"))
    }
}

/// Shows the work as a message names it.
impl fmt::Display for After {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kinds.first().filter(|_| self.is_qualified) {
            Some(resource) => write!(f, "{} {}", resource.kind, self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl fmt::Display for Predecessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// The annotation of a manifest. An empty one counts as none, since templates leave it so.
pub fn of(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][AFTER].as_str().filter(|text| !text.is_empty())
}

/// Refuses a malformed annotation, and work that names itself.
pub fn check(object: &Value, problems: &mut Problems) {
    let path = || Path::of(["metadata", "annotations", AFTER]);
    // A request is often named after the job that it follows.
    let may_share_name = |after: &After| !after.is_qualified && object["kind"] == "BentoRequest";
    match of(object).map(After::from_str) {
        Some(Err(error)) => problems.error(path(), error),
        Some(Ok(after)) if after.names_object(object) && !may_share_name(&after) => problems.error(
            path(),
            "is a cycle: the work names itself. Other work of this name takes KIND/NAME",
        ),
        _ => {}
    }
}

/// The refusal of a cycle among manifests that are submitted together.
pub fn cycle_in(objects: &[&Value]) -> Option<String> {
    fn place<'a>(object: &'a Value, name: &'a str) -> (Option<&'a str>, &'a str) {
        (object["metadata"]["namespace"].as_str(), name)
    }
    let name = |at: usize| objects[at]["metadata"]["name"].as_str().unwrap_or_default();
    let mut by_name = HashMap::<_, Vec<usize>>::new();
    (0..objects.len())
        .for_each(|at| by_name.entry(place(objects[at], name(at))).or_default().push(at));
    let predecessor = |at: usize| {
        let after: After = of(objects[at])?.parse().ok()?;
        let named = by_name.get(&place(objects[at], &after.name))?.iter().copied();
        let mut named = named.filter(|&other| other != at && after.names_object(objects[other]));
        named.next().filter(|_| named.next().is_none())
    };
    let mut is_visited = vec![false; objects.len()];
    for start in 0..objects.len() {
        let mut chain = Vec::new();
        let mut next = Some(start);
        while let Some(at) = next.filter(|&at| !is_visited[at]) {
            is_visited[at] = true;
            chain.push(at);
            next = predecessor(at);
        }
        if let Some(first) = chain.iter().position(|&at| Some(at) == next) {
            let kind = |at: usize| objects[at]["kind"].as_str().unwrap_or_default();
            let members = chain[first..].iter().map(|&at| format!("{} {}", kind(at), name(at)));
            return Some(describe_cycle(members.collect()));
        }
    }
    None
}

/// Each member comes after the next, and the last after the first.
pub fn describe_cycle(mut members: Vec<String>) -> String {
    members.extend(members.first().cloned());
    head(&format!("{AFTER} makes a cycle: {}.", members.join(" after ")), 2000)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn work(kind: &str, name: &str, after: &str) -> Value {
        let api_version =
            KINDS.iter().find(|it| it.kind == kind).map_or("ray.io/v1", |it| &it.api_version);
        let metadata = json!({"name": name, "annotations": {AFTER: after}});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
    }

    #[test]
    fn a_kind_is_written_as_kubectl_takes_it() {
        let groups = |text: &str| {
            Vec::from_iter(text.parse::<After>().unwrap().kinds.iter().map(|it| it.group.as_str()))
        };
        assert_eq!(groups("PyTorchJob/a"), ["kubeflow.org", "training.kubedl.io"]);
        assert_eq!(groups("pytorchjobs.kubeflow.org/a.b"), ["kubeflow.org"]);
        assert_eq!(groups("job/a"), ["batch"]);
        assert!(groups("a").contains(&"ray.io") && !groups("a").contains(&"batch"));
    }

    #[test]
    fn a_malformed_value_and_work_that_names_itself_are_refused() {
        let refusal = |kind, after| {
            let mut problems = Problems::default();
            check(&work(kind, "a", after), &mut problems);
            problems.refusal()
        };
        for (after, words) in [
            ("b, c", "is not NAME or KIND/NAME"),
            ("team/TFJob/b", "is not NAME or KIND/NAME"),
            ("RayService/b", "not a kind that can succeed"),
            ("a", "is a cycle"),
            ("tfjob/a", "is a cycle"),
        ] {
            let refusal = refusal("TFJob", after);
            assert!(refusal.contains(words) && refusal.contains(AFTER), "{after}: {refusal}");
        }
        assert!(refusal("BentoRequest", "BentoRequest/a").contains("is a cycle"));
        for (kind, after) in
            [("TFJob", ""), ("TFJob", "RayJob/a"), ("BentoRequest", "a"), ("RayService", "a")]
        {
            assert_eq!(refusal(kind, after), "");
        }
    }

    #[test]
    fn a_cycle_among_manifests_is_named_without_what_only_leads_to_it() {
        let mut objects = [
            work("RayService", "s", "b"),
            work("BentoRequest", "b", "a"),
            work("TFJob", "a", "BentoRequest/b"),
        ];
        let expected =
            "slipway.dev/after makes a cycle: BentoRequest b after TFJob a after BentoRequest b.";
        assert_eq!(cycle_in(&objects.each_ref()).as_deref(), Some(expected));
        objects[2]["metadata"]["namespace"] = "elsewhere".into();
        assert_eq!(cycle_in(&objects.each_ref()), None);
    }
}
