//! The ways to name an image in a look-up.

use std::str::FromStr;

use slipway_messages::bounds::IMAGE_BYTES;

/// An image by its digest, by its name and tag, or by both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageRef {
    /// `NAME:TAG`.
    pub(crate) name: Option<String>,
    pub(crate) digest: Option<String>,
}

impl FromStr for ImageRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > IMAGE_BYTES {
            return Err(format!("is longer than {IMAGE_BYTES} bytes"));
        }
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (Some(name), Some(digest)),
            None if text.starts_with("sha256:") => (None, Some(text)),
            None => (Some(text), None),
        };
        if !name.is_none_or(is_name) {
            return Err("write it as sha256:DIGEST, NAME@sha256:DIGEST or NAME:TAG".to_owned());
        }
        if !digest.is_none_or(is_digest) {
            return Err("a digest is sha256: and 64 lower-case hexadecimal digits".to_owned());
        }
        // A colon before a slash belongs to the registry's port.
        let has_tag = |name: &str| name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let name = match name {
            Some(name) if has_tag(name) => Some(name.to_owned()),
            Some(name) if digest.is_none() => Some(format!("{name}:latest")),
            _ => None,
        };
        Ok(Self { name, digest: digest.map(str::to_owned) })
    }
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-/:[]".contains(&c))
}

fn is_digest(digest: &str) -> bool {
    let is_hex = |hex: &str| hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64 && is_hex(hex))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_has_a_tag_or_a_digest_or_both() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for (text, name, has_digest) in [
            (digest.clone(), None, true),
            (format!("reg:5000/iris@{digest}"), None, true),
            (format!("reg:5000/iris:v1@{digest}"), Some("reg:5000/iris:v1"), true),
            ("reg:5000/iris:v1".to_owned(), Some("reg:5000/iris:v1"), false),
            ("reg:5000/iris".to_owned(), Some("reg:5000/iris:latest"), false),
        ] {
            let expected =
                ImageRef { name: name.map(Into::into), digest: has_digest.then(|| digest.clone()) };
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for bad in
            ["", "sha256:ab", "iris@", "a b", "a\0", &format!("@{digest}"), &"a".repeat(2000)]
        {
            assert!(bad.parse::<ImageRef>().is_err(), "{bad}");
        }
    }
}
