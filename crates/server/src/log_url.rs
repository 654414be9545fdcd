//! `--log-url-template`: links to the operator's own log store.

use std::str::FromStr;

use axum::http::Uri;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use slipway_messages::rest::Job;

/// All but the characters that RFC 3986 calls unreserved.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A link's span is this much wider at each end, since nodes' clocks differ and pods stop late.
const MARGIN: SignedDuration = SignedDuration::from_mins(5);

/// The container whose log a link leads to.
pub struct LogSource<'a> {
    pub job: &'a Job,
    pub namespace: &'a str,
    pub pod: &'a str,
    pub container: &'a str,
    pub node: Option<&'a str>,
    pub from: Timestamp,
    pub to: Timestamp,
}

impl LogSource<'_> {
    fn start(&self) -> Timestamp {
        self.from.checked_sub(MARGIN).unwrap_or(self.from)
    }

    fn end(&self) -> Timestamp {
        self.to.checked_add(MARGIN).unwrap_or(self.to)
    }
}

type Placeholder = fn(&LogSource) -> String;

const PLACEHOLDERS: [(&str, Placeholder); 11] = [
    ("cluster", |it| it.job.cluster.clone()),
    ("namespace", |it| it.namespace.to_owned()),
    ("job", |it| it.job.name.clone()),
    ("uid", |it| it.job.uid.clone()),
    ("pod", |it| it.pod.to_owned()),
    ("container", |it| it.container.to_owned()),
    ("node", |it| it.node.unwrap_or_default().to_owned()),
    ("from", |it| format!("{:.0}", it.start())),
    ("to", |it| format!("{:.0}", it.end())),
    ("fromMillis", |it| it.start().as_millisecond().to_string()),
    ("toMillis", |it| it.end().as_millisecond().to_string()),
];

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Value(Placeholder),
}

/// The default one is empty, and gives no links.
#[derive(Clone, Debug, Default)]
pub struct LogUrlTemplate(Vec<Piece>);

impl FromStr for LogUrlTemplate {
    type Err = String;

    /// Only a word in braces is a placeholder, so a query may hold JSON or LogQL.
    fn from_str(template: &str) -> Result<Self, String> {
        if template.is_empty() {
            return Ok(Self::default());
        }
        check_origin(template)?;
        let mut pieces = Vec::new();
        let mut parts = template.split('{');
        pieces.extend(parts.next().map(|start| Piece::Text(start.to_owned())));
        for part in parts {
            let is_word = |(name, _): &(&str, &str)| {
                !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            };
            let Some((name, rest)) = part.split_once('}').filter(is_word) else {
                pieces.push(Piece::Text(format!("{{{part}")));
                continue;
            };
            let (_, value) = PLACEHOLDERS.iter().find(|(it, _)| *it == name).ok_or_else(|| {
                let known = PLACEHOLDERS.map(|(name, _)| format!("{{{name}}}")).join(", ");
                format!("{{{name}}} is none of the placeholders {known}")
            })?;
            pieces.extend([Piece::Value(*value), Piece::Text(rest.to_owned())]);
        }
        Ok(Self(pieces))
    }
}

/// The host must be fixed, or a job's name could choose where its readers are sent.
fn check_origin(template: &str) -> Result<(), String> {
    let rest = template.strip_prefix("https://").or_else(|| template.strip_prefix("http://"));
    let rest = rest.ok_or("it must start with https:// or http://")?;
    let host = rest.split(['/', '?', '#']).next().unwrap_or_default();
    if host.contains('@') {
        return Err("it must hold no user or password, since every reader is shown it".into());
    }
    if host.contains('{') || format!("http://{host}/").parse::<Uri>().is_err() {
        return Err(format!("{host:?} is not a host; placeholders may only follow the host"));
    }
    if template.contains(char::is_control) {
        return Err("it must be on one line".into());
    }
    Ok(())
}

impl LogUrlTemplate {
    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn link(&self, source: &LogSource) -> Option<String> {
        let fill = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Value(value) => utf8_percent_encode(&value(source), ENCODED).to_string(),
        };
        self.is_set().then(|| self.0.iter().map(fill).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(template: &str) -> Result<Option<String>, String> {
        let job = &Job { name: "a&b/{pod} é".into(), ..Job::default() };
        let time = "2030-01-01T00:05:00.5Z".parse().unwrap();
        let (namespace, pod, container) = ("ml", "p-0", "main");
        let source = LogSource { job, namespace, pod, container, node: None, from: time, to: time };
        Ok(template.parse::<LogUrlTemplate>()?.link(&source))
    }

    #[test]
    fn values_are_encoded_and_other_braces_stay() {
        assert_eq!(
            link(r#"https://logs:3000/{job}?q={pod="{pod}"}{}&n={node}&{from}&{toMillis}"#),
            Ok(Some(
                concat!(
                    r#"https://logs:3000/a%26b%2F%7Bpod%7D%20%C3%A9?q={pod="p-0"}{}&n="#,
                    "&2030-01-01T00%3A00%3A00Z&1893456600500"
                )
                .to_owned()
            ))
        );
        assert_eq!(link(""), Ok(None));
    }

    #[test]
    fn a_bad_template_is_refused_with_its_fault() {
        for (template, fault) in [
            ("javascript:alert(1)", "https://"),
            ("https://logs/{pods}", "{pods} is none"),
            ("https://{job}.logs/", "not a host"),
            ("https:///x", "not a host"),
            ("https://me:key@logs/", "password"),
            ("https://logs/\n", "one line"),
        ] {
            assert!(link(template).unwrap_err().contains(fault), "{template}");
        }
        slipway_fuzz::texts(&["https://logs/{job}?q={a={pod}}"], |text| link(text).is_ok());
    }
}
