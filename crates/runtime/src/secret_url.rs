use std::{convert::Infallible, fmt, str::FromStr};

/// A URL that may hold credentials. `Display` and `Debug` leave them out.
///
/// Parsing never fails, because clap would print the value that it refuses.
#[derive(Clone)]
pub struct SecretUrl(String);

impl SecretUrl {
    /// The whole URL, to connect with.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for SecretUrl {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        // A value read from a Secret often ends in a newline.
        Ok(Self(text.trim().to_owned()))
    }
}

impl fmt::Display for SecretUrl {
    /// Does not parse the URL, because a malformed one can hold a password too.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, rest) = match self.0.split_once("://") {
            Some((scheme, rest)) if scheme.chars().all(char::is_alphanumeric) => (scheme, rest),
            _ => ("", self.0.as_str()),
        };
        let (before, after) = rest.rsplit_once('@').unwrap_or(("", rest));
        let address = after.split(['?', '#']).next().unwrap_or_default();
        // An `@` after a `?` may be part of a password in the query.
        let unclear = before.contains(['?', '=']) || address.contains(['=', ' ']);
        let separator = if scheme.is_empty() { "" } else { "://" };
        write!(f, "{scheme}{separator}{}", if unclear { "(hidden)" } else { address })
    }
}

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_the_address_and_never_the_credentials() {
        for (url, shown) in [
            ("nats://bus:4222\n", "nats://bus:4222"),
            ("nats://secret@bus:4222", "nats://bus:4222"),
            ("user:secret@bus:4222", "bus:4222"),
            ("postgres://user:se/c@r#et@db/slipway", "postgres://db/slipway"),
            ("postgres://db/slipway?password=secret", "postgres://db/slipway"),
            ("postgres://db/slipway?password=a@secret", "postgres://(hidden)"),
            ("host=db password=secret", "(hidden)"),
        ] {
            let url: SecretUrl = url.parse().unwrap();
            assert_eq!(format!("{url} {url:?}"), format!("{shown} {shown}"));
        }
    }
}
