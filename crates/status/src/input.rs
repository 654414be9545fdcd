//! Parses and validates the messages from NATS.

use slipway_messages::internal::{CodePart, Identity, Inventory, LogTail, Manifest, Report};
use slipway_messages::token;
use slipway_runtime::bus::Delivery;

/// The longest name that Kubernetes gives to anything.
const MAX_NAME_BYTES: usize = 253;

pub enum Input {
    Report(Box<Report>),
    Manifest(Manifest),
    Log(LogTail),
    Code(CodePart),
    Inventory(Inventory),
}

impl Input {
    /// The error says why the message can never be handled.
    pub fn read(delivery: &Delivery, cluster: &str) -> Result<Self, String> {
        let mut input = (delivery.read().map(|read| read.map(Box::new).map(Self::Report)))
            .or_else(|| delivery.read().map(|read| read.map(Self::Manifest)))
            .or_else(|| delivery.read().map(|read| read.map(Self::Log)))
            .or_else(|| delivery.read().map(|read| read.map(Self::Code)))
            .or_else(|| delivery.read().map(|read| read.map(Self::Inventory)))
            .ok_or("this version of Slipway does not know the subject")?
            .map_err(|error| error.to_string())?;
        input.check(cluster)?;
        if let Self::Report(report) = &mut input {
            **report = std::mem::take(&mut **report).bounded();
            crate::limits::clamp_report(report);
        }
        Ok(input)
    }

    /// The UID of the object to confirm with a `Stored` message. An inventory has none.
    pub fn uid(&self) -> Option<&str> {
        match self {
            Self::Report(report) => Some(&report.object.uid),
            Self::Manifest(manifest) => Some(&manifest.uid),
            Self::Log(tail) => Some(&tail.uid),
            Self::Code(part) => Some(&part.uid),
            Self::Inventory(_) => None,
        }
    }

    fn check(&self, own_cluster: &str) -> Result<(), String> {
        let cluster = match self {
            Self::Report(report) => {
                // These make up an event's subject, and one that NATS refuses would stop the outbox.
                let Identity { cluster, namespace, name, kind, .. } = &report.object;
                check_name("namespace", namespace)?;
                check_name("name", name)?;
                check_name("kind", kind)?;
                cluster
            }
            Self::Manifest(manifest) => &manifest.cluster,
            Self::Log(tail) => &tail.cluster,
            Self::Code(part) => part.check().map(|()| &part.cluster)?,
            Self::Inventory(inventory) => &inventory.cluster,
        };
        if cluster != own_cluster {
            return Err(format!(
                "it is from the cluster {cluster:?}, not {own_cluster:?}; \
                 give every service the same --cluster-name"
            ));
        }
        self.uid().map_or(Ok(()), check_uid)
    }
}

pub fn check_uid(uid: &str) -> Result<(), String> {
    if token(uid) != uid {
        return Err("its uid is not a UID".to_owned());
    }
    check_name("uid", uid)
}

fn check_name(field: &str, value: &str) -> Result<(), String> {
    match value.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        length => Err(format!("its {field} has {length} bytes, not 1 to {MAX_NAME_BYTES}")),
    }
}
