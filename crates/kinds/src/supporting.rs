//! The kinds that Slipway installs and validates, but that are not work: they have no pods, events
//! or history.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;
use slipway_frameworks::trainer::check_runtime;
use slipway_resources::kinds::Group;
use slipway_resources::problem::Problems;
use slipway_resources::training::trainer::{RuntimeKind, runtime_crd};
use slipway_resources::{bento, notification, queue};

pub(crate) struct SupportingKind {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub crd: fn() -> CustomResourceDefinition,
    pub validate: fn(&Value) -> Problems,
}

pub(crate) const SUPPORTING_KINDS: &[SupportingKind] = &[
    SupportingKind {
        api_version: bento::API_VERSION,
        kind: "Bento",
        crd: bento::bento_crd,
        validate: bento::check_bento,
    },
    SupportingKind {
        api_version: Group::Trainer.api_version(),
        kind: RuntimeKind::Cluster.name(),
        crd: || runtime_crd(RuntimeKind::Cluster),
        validate: check_runtime,
    },
    SupportingKind {
        api_version: Group::Trainer.api_version(),
        kind: RuntimeKind::Namespaced.name(),
        crd: || runtime_crd(RuntimeKind::Namespaced),
        validate: check_runtime,
    },
    SupportingKind {
        api_version: queue::API_VERSION,
        kind: queue::KIND,
        crd: queue::crd,
        validate: queue::check,
    },
    SupportingKind {
        api_version: notification::API_VERSION,
        kind: notification::KIND,
        crd: notification::crd,
        validate: |object| notification::read(object).1,
    },
];
