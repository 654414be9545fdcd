//! `slipway.dev/after`: work that starts only when other work has succeeded.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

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
