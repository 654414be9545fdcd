//! The order in which `submit` sends its objects.

use std::collections::HashMap;

use slipway_resources::after::{self, After};

use super::submission::is_namespace;
use crate::manifests::input::Input;

/// Namespaces come first, and work last, since its pods need the rest.
///
/// Work follows the work that it waits for. Sent before that, it would take the outcome of an
/// earlier object of that name for the one that it waits for.
pub fn of_sending(inputs: &[Input]) -> Vec<&Input> {
    let (work, mut ordered): (Vec<_>, Vec<_>) = inputs.iter().partition(|it| it.kind.is_some());
    ordered.sort_by_key(|input| !is_namespace(input));
    let mut named = HashMap::<&str, Vec<usize>>::new();
    for (index, input) in work.iter().enumerate() {
        named.entry(input.name()).or_default().push(index);
    }
    let mut is_reached = vec![false; work.len()];
    for first in 0..work.len() {
        let mut path = Vec::from_iter((!is_reached[first]).then_some(first));
        while let Some(&last) = path.last() {
            is_reached[last] = true;
            let predecessor = predecessor(work[last]).and_then(|after| {
                let is_meant = |&index: &usize| {
                    let text = |pointer| work[index].text(pointer);
                    !is_reached[index]
                        && after.matches(text("/apiVersion"), text("/kind"), &after.name)
                };
                named.get(&*after.name)?.iter().copied().find(is_meant)
            });
            match predecessor {
                Some(index) => path.push(index),
                None => ordered.extend(path.pop().map(|index| work[index])),
            }
        }
    }
    ordered
}

fn predecessor(input: &Input) -> Option<After> {
    after::of(&input.document.object)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use slipway_resources::after::AFTER;
    use slipway_resources::manifest;

    use super::*;

    #[test]
    fn work_of_one_name_follows_what_it_waits_for() {
        let document = |(version, kind, after)| {
            let metadata = format!("{{name: iris, annotations: {{{AFTER}: '{after}'}}}}");
            format!("---\n{{apiVersion: {version}, kind: {kind}, metadata: {metadata}}}\n")
        };
        let file = [
            ("ray.io/v1", "RayService", "BentoRequest/iris"),
            ("resources.yatai.ai/v1alpha1", "BentoRequest", "pytorchjob.kubeflow.org/iris"),
            ("kubeflow.org/v1", "PyTorchJob", "elsewhere"),
            ("v1", "ConfigMap", ""),
            ("v1", "Namespace", ""),
        ];
        let documents = manifest::read(file.map(document).concat().as_bytes()).unwrap();
        let inputs = Vec::from_iter(documents.into_iter().map(|it| Input::new(String::new(), it)));
        let sent = of_sending(&inputs).into_iter().map(|input| input.text("/kind"));
        assert!(sent.eq(file.iter().rev().map(|(_, kind, _)| *kind)));
    }
}
