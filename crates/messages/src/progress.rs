//! The progress and metrics that a job's program reports.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One report of a job's progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// By the program's clock.
    pub time: Timestamp,
    pub percent: Option<u32>,
    pub remaining_seconds: Option<u32>,
    /// As reported, so a value may not be a number.
    pub metrics: BTreeMap<String, String>,
}
