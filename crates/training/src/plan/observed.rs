//! The inputs of a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use slipway_frameworks::{Checked, ExtraKind};
use slipway_reconcile::Meta;
use slipway_reconcile::after::Gate;
use slipway_reconcile::claim::QueueSnapshot;
use slipway_resources::kinds::JobKind;

use crate::memory::Memory;
use crate::observe::{ExtraView, JobView, Outage, PodView, QuotaView, Runner, ServiceView};
use crate::settings::Rules;

/// All that a plan depends on.
pub struct Observed<'a> {
    pub kind: &'static JobKind,
    pub view: &'a JobView,
    pub manifest: &'a Value,
    pub checked: &'a Checked,
    pub children: &'a Children,
    pub memory: &'a Memory,
    /// History has this version of the job.
    pub stored: bool,
    pub rules: &'a Rules,
    pub now: Timestamp,
}

/// The objects labelled with the job's name, which an earlier job of that name may have left, and
/// the other objects that affect the job.
#[derive(Clone, Debug, Default)]
pub struct Children {
    pub pods: Vec<Arc<PodView>>,
    pub services: Vec<Arc<ServiceView>>,
    pub extras: Vec<(ExtraKind, Arc<ExtraView>)>,
    /// The outages of the pods' nodes, by node name.
    pub outages: BTreeMap<String, Outage>,
    /// The conditions of the nodes on which containers have exited, by node name.
    pub node_conditions: BTreeMap<String, Vec<String>>,
    /// The namespace's ResourceQuotas.
    pub quotas: Vec<Arc<QuotaView>>,
    /// The job's scheduled runs, each with whether history has it.
    pub runs: Vec<(Arc<JobView>, bool)>,
    pub queueing: QueueSnapshot,
    /// `None` unless the job waits for a predecessor.
    pub gate: Option<Gate>,
    /// What runs a job that another operator started, or why that could not be read.
    pub runner: Option<Result<Runner, String>>,
    /// Why a TrainJob has no runtime.
    pub missing_runtime: Option<String>,
    pub progress_ca: Option<Arc<str>>,
}

impl Observed<'_> {
    pub(super) fn owns(&self, child: &Meta) -> bool {
        child.is_owned_by(&self.view.meta.uid)
    }

    pub(super) fn own_pods(&self) -> impl Iterator<Item = &PodView> {
        self.children.pods.iter().map(|pod| &**pod).filter(|pod| self.owns(&pod.meta))
    }

    pub(super) fn own_services(&self) -> impl Iterator<Item = &ServiceView> {
        self.children.services.iter().map(|it| &**it).filter(|it| self.owns(&it.meta))
    }

    pub(super) fn outage(&self, pod: &PodView) -> Option<Outage> {
        self.children.outages.get(pod.node.as_ref()?).copied()
    }

    /// Since when the pod's node has been unreachable. The pod may show that before the node does.
    pub(super) fn unreachable_since(&self, pod: &PodView) -> Option<Timestamp> {
        self.outage(pod).map(|outage| outage.since).or(pod.unreachable_since)
    }
}
