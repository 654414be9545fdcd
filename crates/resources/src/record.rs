//! The format version of `status.slipway`, in every kind.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Raise it when a record gains a field or a value that an earlier release would misread or drop.
/// A record with no version is of version 1.
pub const VERSION: u64 = 5;

/// A record's `version`. It is written as [`VERSION`], and a later one cannot be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(VERSION)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u64::deserialize(deserializer)? {
            ..=VERSION => Ok(Self),
            later => Err(D::Error::custom(format!(
                "a later release of Slipway wrote version {later}, and this one reads up to {VERSION}"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::bento::BentoRequestStatus;
    use crate::ray::{RayClusterStatus, RayJobStatus, RayServiceStatus};
    use crate::status::JobStatus;

    fn rewritten<S: Serialize + for<'a> Deserialize<'a>>(record: &Value) -> Option<Value> {
        let status = S::deserialize(json!({"slipway": record})).ok()?;
        Some(json!(status)["slipway"].take())
    }

    #[test]
    fn every_kind_opens_the_first_version_and_takes_no_other_record_for_erased() {
        let step = json!({"number": 1, "event": "created", "phase": "Pending", "time": "2030-01-01T00:00:00Z"});
        for rewritten in [
            rewritten::<JobStatus>,
            rewritten::<RayServiceStatus>,
            rewritten::<RayClusterStatus>,
            rewritten::<RayJobStatus>,
            rewritten::<BentoRequestStatus>,
        ] {
            let first = rewritten(&json!({"phase": "Running", "transitions": [step]})).unwrap();
            assert_eq!(
                (&first["version"], &first["transitions"]),
                (&json!(VERSION), &json!([step]))
            );
            assert_eq!(rewritten(&first).as_ref(), Some(&first));
            assert_eq!(rewritten(&json!({"version": VERSION + 1})), None);
            assert_eq!(rewritten(&json!({"phase": "Paused", "transitions": [step]})), None);
        }
    }
}
