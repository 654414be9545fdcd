//! A job that waits for other work.

use serde_json::json;
use slipway_reconcile::after::{Gate, GateState};
use slipway_resources::after::Predecessor;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;

use super::{KUBEFLOW, World, world};

impl World {
    fn phase_at_gate(&mut self, state: Option<GateState>) -> Phase {
        let predecessor = Some(Predecessor { uid: "first".into(), ..Predecessor::default() });
        self.others.gate = state.map(|state| Gate { predecessor, state });
        self.settle();
        self.view.record().unwrap().phase
    }
}

fn waiting() -> World {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({"activeDeadlineSeconds": 60}));
    world.phase_at_gate(Some(GateState::Waiting("Not yet.".into())));
    world.wait_and_settle(3600);
    let record = world.view.record().unwrap();
    assert_eq!(
        (record.phase, &*record.message, &record.claim),
        (Phase::Pending, "Not yet.", &None)
    );
    assert!(world.created.is_empty());
    world
}

#[test]
fn it_starts_when_its_predecessor_succeeds_or_its_annotation_is_removed() {
    for state in [Some(GateState::Open), None] {
        let mut world = waiting();
        assert_eq!(world.phase_at_gate(state.clone()), Phase::Starting);
        assert_eq!(world.view.record().unwrap().after.is_some(), state.is_some());
        assert_eq!(world.pods.len(), 3);
    }
}

#[test]
fn it_fails_with_its_predecessor_and_never_has_a_pod() {
    let mut world = waiting();
    let failed = GateState::Failed(Reason::PredecessorFailed, "It broke.".into());
    assert_eq!(world.phase_at_gate(Some(failed)), Phase::Failed);
    assert_eq!(world.phase_at_gate(None), Phase::Failed);
    assert_eq!((&*world.view.record().unwrap().message, world.created.len()), ("It broke.", 0));
}
