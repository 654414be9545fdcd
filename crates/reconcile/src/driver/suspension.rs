//! Lifts the suspension that a manifest has for Kueue's sake, once, so that the work joins its queue.
//!
//! It is lifted before the object's first status, by a write that changes its generation. Where that
//! must wait, an annotation says so, and the same write removes it. So a crash loses nothing, and no
//! later suspension is lifted.

use serde_json::{Value, json};
use slipway_resources::kueue::{MULTIKUEUE, RESUME_ANNOTATION, label};

use crate::Kueue;
use crate::coverage::Labels;

/// Where the kinds keep the field, below `spec`.
const HOLDERS: [&str; 3] = ["", "runPolicy", "rayClusterConfig"];

/// Of an object that has Kueue's queue label.
#[derive(Clone, Debug, PartialEq)]
pub struct Suspension {
    /// The change to the spec that resumes it. Null if it is not suspended.
    resume: Value,
    is_marked: bool,
}

/// What is known of the object and its surroundings.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    pub has_record: bool,
    pub is_as_created: bool,
    pub is_covered: bool,
    pub kueue: Kueue,
}

impl Suspension {
    /// `None` without the label, and for work that MultiKueue runs elsewhere.
    pub fn read(labels: &Labels, annotations: &Labels, spec: &Value) -> Option<Self> {
        labels.get(label::QUEUE).filter(|queue| !queue.is_empty())?;
        let mut resume = Value::Null;
        for name in HOLDERS {
            let holder = if name.is_empty() { spec } else { &spec[name] };
            if holder["managedBy"] == MULTIKUEUE {
                return None;
            }
            if holder["suspend"] == true {
                let holder = if name.is_empty() { &mut resume } else { &mut resume[name] };
                holder["suspend"] = false.into();
            }
        }
        Some(Self { resume, is_marked: annotations.contains_key(RESUME_ANNOTATION) })
    }

    pub(super) fn is_marked(&self) -> bool {
        self.is_marked
    }

    /// The merge patch that the object needs now, if any.
    pub(super) fn patch(&self, it: Situation) -> Option<Value> {
        let is_suspended = !self.resume.is_null();
        // Kueue suspends and resumes its work at will, so under it every suspension is its own.
        let is_for_queue = it.kueue.is_running || (is_suspended && it.is_as_created);
        if !self.is_marked && (it.has_record || !is_for_queue) {
            return None;
        }
        let mark =
            |value: Option<&str>| json!({"metadata": {"annotations": {RESUME_ANNOTATION: value}}});
        if it.kueue.is_running || (is_suspended && !it.is_covered) {
            return (!self.is_marked).then(|| mark(Some("true")));
        }
        let mut patch = if self.is_marked { mark(None) } else { json!({}) };
        if is_suspended {
            patch["spec"] = self.resume.clone();
        }
        Some(patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW: Situation = Situation {
        has_record: false,
        is_as_created: true,
        is_covered: true,
        kueue: Kueue { is_running: false },
    };

    fn patch(is_marked: bool, spec: &Value, situation: Situation) -> Option<Value> {
        let labels = Labels::from([(label::QUEUE.to_owned(), "q".to_owned())]);
        let mark = is_marked.then(|| (RESUME_ANNOTATION.to_owned(), "true".to_owned()));
        Suspension::read(&labels, &Labels::from_iter(mark), spec)?.patch(situation)
    }

    fn mark(value: Option<&str>) -> Value {
        json!({"metadata": {"annotations": {RESUME_ANNOTATION: value}}})
    }

    #[test]
    fn only_the_suspension_that_work_is_created_with_is_lifted() {
        let nested = |value| json!({"runPolicy": {"suspend": value}});
        assert_eq!(patch(false, &nested(true), NEW), Some(json!({"spec": nested(false)})));
        assert_eq!(patch(false, &nested(false), NEW), None);
        // An earlier release recorded it as suspended.
        assert_eq!(patch(false, &nested(true), Situation { has_record: true, ..NEW }), None);
        // Its user suspended it between the lifting and its first status.
        assert_eq!(patch(false, &nested(true), Situation { is_as_created: false, ..NEW }), None);
        assert_eq!(patch(false, &json!({"suspend": true, "managedBy": MULTIKUEUE}), NEW), None);
        let unlabelled = Suspension::read(&Labels::new(), &Labels::new(), &nested(true));
        assert_eq!(unlabelled, None);
    }

    #[test]
    fn work_stays_suspended_until_a_queue_covers_it_and_kueue_has_stopped() {
        let (suspended, resumed) = (json!({"suspend": true}), json!({"suspend": false}));
        let under_kueue = Situation { kueue: Kueue { is_running: true }, ..NEW };
        for waiting in [under_kueue, Situation { is_covered: false, ..NEW }] {
            assert_eq!(patch(false, &suspended, waiting), Some(mark(Some("true"))));
            assert_eq!(patch(true, &suspended, Situation { has_record: true, ..waiting }), None);
        }
        let later = Situation { has_record: true, is_as_created: false, ..NEW };
        let mut lifted = mark(None);
        lifted["spec"] = resumed.clone();
        assert_eq!(patch(true, &suspended, later), Some(lifted));
        // Kueue may preempt what it has admitted. Without it, the next suspension is a user's.
        assert_eq!(patch(true, &resumed, under_kueue), None);
        assert_eq!(patch(true, &resumed, later), Some(mark(None)));
    }
}
