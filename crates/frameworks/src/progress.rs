//! Replica counts by role, from which a framework decides whether its job runs or has succeeded.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoleProgress {
    pub replicas: u32,
    pub active: u32,
    pub succeeded: u32,
    pub failed: u32,
    /// Replica 0 has succeeded.
    pub first_succeeded: bool,
}

impl RoleProgress {
    pub(crate) fn exists(self) -> bool {
        self.replicas > 0
    }

    /// True too of a role with no replicas.
    pub(crate) fn all_succeeded(self) -> bool {
        self.succeeded == self.replicas
    }
}

/// Progress by canonical role name.
#[derive(Clone, Debug, Default)]
pub struct Progress<'a>(pub BTreeMap<&'a str, RoleProgress>);

impl Progress<'_> {
    pub(crate) fn of(&self, role: &str) -> RoleProgress {
        self.0.get(role).copied().unwrap_or_default()
    }

    /// The first of `roles` that has replicas, or else all of the job's replicas as one role.
    pub(crate) fn leading(&self, roles: &[&str]) -> RoleProgress {
        let leader = roles.iter().map(|role| self.of(role)).find(|role| role.exists());
        leader.unwrap_or_else(|| self.total())
    }

    pub fn total(&self) -> RoleProgress {
        self.0.values().fold(RoleProgress::default(), |sum, role| RoleProgress {
            replicas: sum.replicas + role.replicas,
            active: sum.active + role.active,
            succeeded: sum.succeeded + role.succeeded,
            failed: sum.failed + role.failed,
            first_succeeded: false,
        })
    }
}
