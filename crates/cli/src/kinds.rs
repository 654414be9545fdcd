//! Kinds of work, as they are named on the command line.

use slipway_kinds::Kind;
use slipway_resources::problem::suggestion;

/// The server's `kind` parameter for all kinds, or for those that [`matching`] gave.
pub fn query(kinds: &[Kind]) -> Option<String> {
    match kinds {
        [first, rest @ ..] if rest.iter().all(|it| it.group() == first.group()) => {
            Some(first.to_string())
        }
        [first, ..] if kinds.len() < Kind::all().count() => Some(first.name().to_owned()),
        _ => None,
    }
}

/// The kinds that a user may mean by `pytorchjob`, `PyTorchJobs.kubeflow.org` or
/// `pytorchjob.kubedl`.
pub fn matching(typed: &str) -> Result<Vec<Kind>, String> {
    let typed = typed.to_ascii_lowercase();
    let (name, group) = typed.split_once('.').unwrap_or((&typed, ""));
    let kinds = Kind::all().filter(|kind| {
        let resource = kind.resource();
        let qualified = format!(".{}.{}.", resource.version, resource.group);
        (resource.kind.eq_ignore_ascii_case(name) || resource.plural == name)
            && (group.is_empty() || qualified.contains(&format!(".{group}.")))
    });
    let kinds: Vec<_> = kinds.collect();
    if !kinds.is_empty() {
        return Ok(kinds);
    }
    let names = |kind: Kind| [kind.name().to_ascii_lowercase(), kind.to_string()];
    let known: Vec<_> = Kind::all().flat_map(names).collect();
    let hint = suggestion(&typed, known.iter().map(String::as_str));
    Err(format!("{typed:?} is not a kind of job{hint}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(typed: &str) -> Vec<String> {
        matching(typed).unwrap().iter().map(Kind::to_string).collect()
    }

    #[test]
    fn a_kind_may_be_named_with_or_without_its_group() {
        assert_eq!(names("TFJobs"), ["tfjob.kubeflow.org", "tfjob.training.kubedl.io"]);
        assert_eq!(names("tfjobs.v1.kubeflow.org"), ["tfjob.kubeflow.org"]);
        assert_eq!(names("tfjob.kubedl"), ["tfjob.training.kubedl.io"]);
        assert!(matching("jaxjob.kubedl").is_err());
        assert!(matching("pytorchjb").unwrap_err().ends_with(r#"mean "pytorchjob"?"#));
    }
}
