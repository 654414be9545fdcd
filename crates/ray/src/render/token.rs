//! A cluster's token, and the environment variables that pass it to Ray.

use serde_json::{Value, json};

use super::ParsedCluster;
use super::pod::set_default;
use crate::auth::{Auth, MODE_VARIABLE, TOKEN_KEY, TOKEN_VARIABLE};
use crate::json::{items, push_if_absent};
use crate::observe::{PodView, own_annotation};

/// From this version on, Ray starts only with a token or with authentication disabled.
const WANTS_TOKEN: (u32, u32) = (2, 61);

impl ParsedCluster<'_> {
    /// The name of the Secret with the token that this head expects. Until the cluster has its auth
    /// annotation, the name is read from the head.
    pub fn dashboard_secret(&self, head: &PodView) -> Option<String> {
        match self.object.annotation(own_annotation::AUTH) {
            Some(_) => self.auth().into_secret(),
            None => head.auth.clone().into_secret(),
        }
    }

    /// The Secret that the reconciler must create, without its token.
    pub fn own_secret(&self) -> Option<Value> {
        let is_named = self.named_secret().is_some() || self.has_variable(TOKEN_VARIABLE);
        let name = self.auth().into_secret().filter(|name| name == self.name() && !is_named)?;
        Some(json!({"apiVersion": "v1", "kind": "Secret", "metadata": self.metadata(&name)}))
    }

    /// The setting that releases with no default token gave this cluster's pods.
    pub fn legacy_auth(&self) -> Auth {
        if self.spec.uses_token() {
            Auth::Default
        } else if self.has_own_auth() || !items(&self.head_container()["envFrom"]).is_empty() {
            Auth::Unset
        } else {
            Auth::Disabled
        }
    }

    pub(super) fn add_token(&self, container: &mut Value) {
        match self.auth() {
            Auth::Secret(name) => {
                // If Ray's version is unknown, the token is set and the mode is left to Ray's
                // default.
                if self.spec.uses_token() || self.wants_token() == Some(true) {
                    set_default(container, MODE_VARIABLE, "token");
                }
                let source = json!({"secretKeyRef": {"name": name, "key": TOKEN_KEY}});
                let variable = json!({"name": TOKEN_VARIABLE, "valueFrom": source});
                push_if_absent(&mut container["env"], "name", variable);
            }
            Auth::Disabled => set_default(container, MODE_VARIABLE, "disabled"),
            Auth::Default | Auth::Unset => {}
        }
    }

    fn auth(&self) -> Auth {
        let mode = self.spec.auth_options.as_ref().and_then(|it| it.mode.as_deref());
        let recorded = self.object.annotation(own_annotation::AUTH).and_then(Auth::parse);
        let own = || Auth::Secret(self.named_secret().unwrap_or(self.name()).to_owned());
        match (mode, recorded) {
            (Some("disabled"), _) => Auth::Disabled,
            (Some("token"), Some(recorded @ Auth::Secret(_))) if self.named_secret().is_none() => {
                recorded
            }
            (Some("token"), _) => own(),
            // The cluster was upgraded to a version of Ray that does not start with no setting.
            (_, Some(Auth::Unset)) if self.wants_token() == Some(true) => self.legacy_auth(),
            (_, Some(recorded)) if recorded != Auth::Default => recorded,
            _ if self.has_own_auth() => Auth::given_by(items(&self.head_container()["env"])),
            _ if self.wants_token() == Some(false) => Auth::Unset,
            _ => own(),
        }
    }

    fn named_secret(&self) -> Option<&str> {
        let options = self.spec.auth_options.as_ref().filter(|_| self.spec.uses_token())?;
        options.secret_name.as_deref().filter(|name| !name.is_empty())
    }

    /// `None` if Ray's version is unknown. The image's tag counts too, because an upgrade often
    /// changes it and not `rayVersion`.
    fn wants_token(&self) -> Option<bool> {
        let image = self.head_container()["image"].as_str().unwrap_or_default();
        let tag = image.rsplit_once("/ray:").map(|(_, tag)| tag);
        let versions = [self.spec.ray_version.as_deref(), tag].into_iter().flatten();
        let newest = versions.filter_map(slipway_resources::ray::version).max();
        newest.map(|version| version >= WANTS_TOKEN)
    }

    /// Whether the user has configured authentication in the head's template.
    fn has_own_auth(&self) -> bool {
        let is_ray_directory =
            |it: &Value| it["mountPath"].as_str().is_some_and(|it| it.contains("/.ray"));
        self.has_variable("RAY_AUTH_")
            || items(&self.head_container()["volumeMounts"]).iter().any(is_ray_directory)
    }

    fn has_variable(&self, start: &str) -> bool {
        let variables = items(&self.head_container()["env"]).iter();
        variables.filter_map(|it| it["name"].as_str()).any(|name| name.starts_with(start))
    }
}
