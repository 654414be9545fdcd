//! Each edit of a BentoRequest has one build, with one outcome, which matches what happened.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{Change, Evidence, ExitCause, NAME, Work, items, text};
use crate::stand_in::code;

/// The edit that the status is about.
fn edit(request: &Change) -> Option<u64> {
    let conditions = items(&request.object["status"]["conditions"]);
    conditions.iter().find(|it| it["type"] == "BentoAvailable")?["observedGeneration"].as_u64()
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    for (uid, build) in &evidence.submitted {
        let (Work::Build { fails }, name) = (&build.work, &build.name) else { continue };
        let show = |change: &Change| format!("{name}: {}", change.object["status"]);
        let holds_edit = |bento: &Value, edit| {
            let digest = text(bento, "/image").split_once('@').unwrap_or_default().1;
            evidence.images.get(digest) == Some(&code(name, edit))
        };
        let mut outcomes = BTreeMap::new();
        for (change, edit) in evidence.changes_of(uid).iter().filter_map(|it| Some((it, edit(it)?)))
        {
            let phase = text(change.record(), "/phase");
            let is_unchanged = outcomes.get(&edit).is_none_or(|outcome| *outcome == phase);
            findings.always(Guarantee::OneOutcomePerBuild, is_unchanged, || show(change));
            let is_true = match phase {
                "Succeeded" => holds_edit(&change.record()["bento"], edit),
                "Failed" => evidence.runs_of(uid).any(|run| run.ended(ExitCause::Crashed)),
                _ => continue,
            };
            outcomes.insert(edit, phase);
            let is_expected = *fails == (phase == "Failed");
            findings.always(Guarantee::BuildOutcomeIsTrue, is_true && is_expected, || show(change));
        }

        let events = evidence.end.history.get(uid).into_iter().flatten();
        let recorded = events.map(|it| text(it, "/type"));
        let recorded =
            recorded.filter(|it| it.ends_with(".succeeded") || it.ends_with(".failed")).count();
        let is_each_recorded =
            recorded == outcomes.len() || (build.deleted && recorded < outcomes.len());
        findings.eventually(Guarantee::OneOutcomePerBuild, is_each_recorded, || {
            format!("{name} has {recorded} outcomes in history, and had {outcomes:?}")
        });

        let Some(last) = evidence.changes_of(uid).last().filter(|_| !build.deleted) else {
            continue;
        };
        let latest = last.object["metadata"]["generation"].as_u64().unwrap_or(0);
        let bento = evidence.end.bentos.iter().find(|bento| text(bento, NAME) == name);
        let is_done = outcomes.contains_key(&latest)
            && bento.map_or(*fails, |bento| holds_edit(&bento["spec"], latest));
        findings.eventually(Guarantee::BuildOutcomeIsTrue, is_done, || show(last));
    }
}
