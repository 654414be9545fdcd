//! The bearer token of a request to one of Slipway's servers.

/// The token in the value of an `Authorization` header. The scheme's case does not matter.
pub fn bearer_token(header: &str) -> Option<&str> {
    let (scheme, token) = header.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
