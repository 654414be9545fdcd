//! How a cluster's nodes authenticate when its spec does not say.
//!
//! A worker can join only a head with the same setting, and clients hold the token. The setting is
//! therefore chosen once for each cluster, and stored in an annotation on it.

use serde_json::Value;

/// The key of the token in a cluster's Secret.
pub const TOKEN_KEY: &str = "auth_token";
pub const MODE_VARIABLE: &str = "RAY_AUTH_MODE";
pub const TOKEN_VARIABLE: &str = "RAY_AUTH_TOKEN";

#[derive(Clone, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Auth {
    /// The cluster gets its own token, if its version of Ray requires one.
    Default,
    /// The cluster uses the token in the Secret of this name.
    #[strum(to_string = "secret/{0}")]
    Secret(String),
    Disabled,
    /// No authentication variable is set.
    #[default]
    Unset,
}

impl Auth {
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "default" => Some(Self::Default),
            "disabled" => Some(Self::Disabled),
            "unset" => Some(Self::Unset),
            _ => Self::secret(text.strip_prefix("secret/")?),
        }
    }

    /// The setting that a container with these environment variables has.
    pub fn given_by(env: &[Value]) -> Self {
        let last = |name: &str| env.iter().rfind(|it| it["name"] == name).unwrap_or(&Value::Null);
        if last(MODE_VARIABLE)["value"] == "disabled" {
            return Self::Disabled;
        }
        let source = &last(TOKEN_VARIABLE)["valueFrom"]["secretKeyRef"];
        let name = source["name"].as_str().filter(|_| source["key"] == TOKEN_KEY);
        name.and_then(Self::secret).unwrap_or_default()
    }

    pub fn into_secret(self) -> Option<String> {
        match self {
            Self::Secret(name) => Some(name),
            _ => None,
        }
    }

    fn secret(name: &str) -> Option<Self> {
        slipway_resources::ray::is_object_name(name).then(|| Self::Secret(name.to_owned()))
    }
}
