//! Kinds of work, as they are named on the command line.

use slipway_client::Job;
use slipway_kinds::Kind;
use slipway_kinds::external::ExternalKind;
use slipway_resources::problem::suggestion;

/// The kinds that a user means.
#[derive(Clone, Debug)]
pub struct Kinds {
    /// Whose objects to read.
    pub registered: Vec<Kind>,
    /// Narrows Workloads to those with such a top owner.
    external: Option<ExternalKind>,
}

impl Kinds {
    pub fn all() -> Self {
        Self { registered: Kind::all().collect(), external: None }
    }

    pub fn one(kind: Kind) -> Self {
        Self { registered: vec![kind], external: None }
    }

    /// Reads `pytorchjob`, `PyTorchJobs.kubeflow.org`, `pytorchjob.kubedl` or `job.batch`.
    pub fn parse(typed: &str) -> Result<Self, String> {
        let typed = typed.to_ascii_lowercase();
        let (name, group) = typed.split_once('.').unwrap_or((&typed, ""));
        let registered = Vec::from_iter(Kind::all().filter(|kind| {
            let resource = kind.resource();
            let qualified = format!(".{}.{}.", resource.version, resource.group);
            (resource.kind.eq_ignore_ascii_case(name) || resource.plural == name)
                && (group.is_empty() || qualified.contains(&format!(".{group}.")))
        }));
        if !registered.is_empty() {
            return Ok(Self { registered, external: None });
        }
        // Anything can own pods, so only a near miss can be told to be a mistake.
        let known = Vec::from_iter(Kind::own().map(|kind| kind.name().to_ascii_lowercase()));
        let hint = suggestion(name, known.iter().map(String::as_str));
        match ExternalKind::parse(&typed) {
            external @ Some(_) if hint.is_empty() => {
                Ok(Self { external, ..Self::one(Kind::Workload) })
            }
            _ if known.iter().any(|it| it == name) => Err(format!("{name} is not in {group:?}")),
            _ => Err(format!("{typed:?} is not a kind of job{hint}")),
        }
    }

    /// Whether a job that was read from one of `registered` is meant.
    pub fn includes(&self, job: &Job) -> bool {
        self.external.as_ref().is_none_or(|kind| kind.matches(job))
    }

    /// The server's `kind` parameter.
    pub fn query(&self) -> Option<String> {
        match (&self.external, &self.registered[..]) {
            (Some(external), _) => Some(external.to_string()),
            (_, [first, rest @ ..]) if rest.iter().all(|it| it.group() == first.group()) => {
                Some(first.to_string())
            }
            (_, all @ [first, ..]) if all.len() < Kind::all().count() => {
                Some(first.name().to_owned())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(typed: &str) -> Vec<String> {
        Kinds::parse(typed).unwrap().registered.iter().map(Kind::to_string).collect()
    }

    #[test]
    fn a_kind_may_be_named_with_or_without_its_group() {
        assert_eq!(names("TFJobs"), ["tfjob.kubeflow.org", "tfjob.training.kubedl.io"]);
        assert_eq!(names("tfjobs.v1.kubeflow.org"), ["tfjob.kubeflow.org"]);
        assert_eq!(names("tfjob.kubedl"), ["tfjob.training.kubedl.io"]);
        assert!(Kinds::parse("jaxjob.kubedl").is_err());
        assert!(Kinds::parse("pytorchjb").unwrap_err().ends_with(r#"mean "pytorchjob"?"#));
    }

    #[test]
    fn the_usual_owners_of_pods_are_not_taken_for_mistakes() {
        let owners = "job jobs job.batch cronjob jobset pod pods podgroup deployment statefulset \
                      leaderworkerset notebook workflow inferenceservice";
        for typed in owners.split(' ') {
            assert_eq!(names(typed), ["workload.slipway.dev"]);
            assert_eq!(Kinds::parse(typed).unwrap().query().as_deref(), Some(typed));
        }
    }
}
