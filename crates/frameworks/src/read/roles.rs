//! The replica field: roles, their templates and their defaults.

use std::collections::HashSet;

use serde_json::{Value, json};
use slipway_resources::json::items;
use slipway_resources::problem::suggestion;

use super::{Field, JobReader};
use crate::framework::{RoleProfile, UnknownRoles};
use crate::job::{Awaited, Dependency, Role};
use crate::kubedl::spot;
use crate::pod::list;
use crate::policy::RestartPolicy;

const RESTART_POLICIES: [(&str, RestartPolicy); 4] = [
    ("Always", RestartPolicy::Always),
    ("OnFailure", RestartPolicy::OnFailure),
    ("Never", RestartPolicy::Never),
    ("ExitCode", RestartPolicy::ExitCode),
];

/// Far above any framework's roles, and low enough to bound a job's status.
pub(crate) const MAX_ROLES: usize = 32;
/// A role's name is used as a label value.
const MAX_ROLE_NAME: usize = 63;
/// Each container gets a copy of the variables that list the job's peers.
pub(crate) const MAX_CONTAINERS: usize = 100;

pub(super) fn read(reader: &mut JobReader) {
    let declared = reader.spec.get(reader.kind.replica_field());
    if declared.entries().count() > MAX_ROLES {
        return declared.refuse(&mut reader.problems, format!("has more than {MAX_ROLES} roles"));
    }
    for (key, field) in declared.entries() {
        let Some((name, profile)) = find_profile(reader, key, &field) else { continue };
        if reader.roles.iter().any(|role| role.name.eq_ignore_ascii_case(&name)) {
            field.refuse(&mut reader.problems, format!("declares the role {name} a second time"));
            continue;
        }
        let replicas = field.get("replicas").count(&mut reader.problems);
        let replicas = replicas.unwrap_or(profile.replicas);
        reader.add_role(&name, profile, replicas, &field);
    }
}

fn find_profile(
    reader: &mut JobReader,
    key: &str,
    field: &Field,
) -> Option<(String, &'static RoleProfile)> {
    let profile = reader.profile;
    let same = |name: &str| name == key || (profile.any_case && name.eq_ignore_ascii_case(key));
    if let Some(known) = profile.roles.iter().find(|role| same(role.name)) {
        return Some((known.name.to_owned(), known));
    }
    if reader.is_kubedl() && key.eq_ignore_ascii_case("AIMaster") {
        field.refuse(&mut reader.problems, "AIMaster is not supported: remove this role");
        return None;
    }
    let names: Vec<&str> = profile.roles.iter().map(|role| role.name).collect();
    let kind = reader.kind.kind();
    let hint = suggestion(key, names.iter().copied());
    let unknown = format!("is not a role of {kind} ({})", names.join(", "));
    let problems = &mut reader.problems;
    match profile.unknown_roles {
        UnknownRoles::Refused => field.refuse(problems, format!("{unknown}{hint}")),
        UnknownRoles::Ignored => field.warn(problems, format!("{unknown}, and gets no pods{hint}")),
        UnknownRoles::Run if key.len() > MAX_ROLE_NAME => {
            let message = format!("a role's name may have at most {MAX_ROLE_NAME} characters");
            field.refuse(problems, message);
        }
        UnknownRoles::Run if !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') => {
            field.refuse(problems, "a role's name may hold only letters, digits and '-'");
        }
        UnknownRoles::Run => {
            field.warn(problems, format!("{unknown}, though it gets its pods{hint}"));
            return Some((key.to_owned(), &RoleProfile::PLAIN));
        }
    }
    None
}

impl JobReader<'_> {
    /// Adds a role whose template and policies are under `field`.
    pub fn add_role(
        &mut self,
        name: &str,
        profile: &'static RoleProfile,
        replicas: u32,
        field: &Field,
    ) {
        let restart = field.get("restartPolicy").choice(&RESTART_POLICIES, &mut self.problems);
        let template = field.get("template");
        let pod = template.get("spec");
        if pod.get("restartPolicy").text().is_some() {
            let message = "is ignored: set restartPolicy on the role, beside its template";
            pod.get("restartPolicy").warn(&mut self.problems, message);
        }
        let main_container = self.main_container(profile, &pod.get("containers"));
        let mut template = template.value.clone();
        let port = self.named_port(profile, &mut template, &main_container);
        let until =
            if self.profile.waits_for_readiness { Awaited::Ready } else { Awaited::Running };
        self.roles.push(Role {
            name: name.to_owned(),
            lower_name: name.to_ascii_lowercase(),
            replicas,
            restart: restart.unwrap_or(profile.restart),
            main_container,
            after: Vec::from_iter(
                profile.after.map(|role| Dependency { role: role.into(), until }),
            ),
            purpose: profile.purpose,
            port,
            template,
            spot: spot::read(&field.get("spotReplicaSpec"), replicas, &mut self.problems),
            profile,
            path: field.path.clone(),
        });
        let order = |role: &Role| self.profile.roles.iter().position(|p| p.name == role.name);
        self.roles.sort_by_key(|role| order(role).unwrap_or(usize::MAX));
    }

    fn main_container(&mut self, role: &RoleProfile, containers: &Field) -> String {
        let problems = &mut self.problems;
        if items(containers.value).len() > MAX_CONTAINERS {
            containers.refuse(problems, format!("has more than {MAX_CONTAINERS} containers"));
            return String::new();
        }
        let mut names = Vec::new();
        let mut seen = HashSet::new();
        for container in containers.items() {
            container.get("image").required_text(problems);
            let Some(name) = container.get("name").required_text(problems) else { continue };
            if !seen.insert(name) {
                container.get("name").refuse(problems, format!("{name:?} is used twice"));
            }
            names.push(name);
        }
        let wanted = self.profile.container;
        if items(containers.value).is_empty() {
            containers.refuse(problems, "needs at least one container");
        } else if !role.any_container && !names.contains(&wanted) && !names.is_empty() {
            let hint = match slipway_resources::problem::near_miss(wanted, names.iter().copied()) {
                Some(typed) => format!("; did you mean {wanted:?} in place of {typed:?}?"),
                None => format!("; found {}", names.join(", ")),
            };
            containers.refuse(problems, format!("needs a container named {wanted:?}{hint}"));
        }
        let chosen = self.spec.get("mainContainer").text();
        let preferred = chosen.into_iter().chain([wanted]).find(|name| names.contains(name));
        preferred.or(names.first().copied()).unwrap_or(wanted).to_owned()
    }

    /// The number under the kind's port name, which is added to the template if it is missing.
    fn named_port(&self, role: &RoleProfile, template: &mut Value, main: &str) -> u16 {
        let name = self.profile.port_name;
        let default = self.profile.port;
        let containers = template.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
        let Some(main) = containers.into_iter().flatten().find(|c| c["name"] == main) else {
            return default;
        };
        match items(&main["ports"]).iter().find(|port| port["name"] == name) {
            Some(port) => port["containerPort"].as_u64().and_then(|n| n.try_into().ok()),
            None if role.service && !name.is_empty() => {
                list(main, "ports").push(json!({"name": name, "containerPort": default}));
                None
            }
            None => None,
        }
        .unwrap_or(default)
    }
}
