//! The dashboard: the files in `dashboard/`, served as they are from inside the binary.

use std::{collections::HashMap, sync::LazyLock};

use axum::{
    Router,
    extract::{Path, Request},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
    routing::get,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

use crate::problem::{Failure, Result};

/// Only this server is asked for anything, and no string can become markup or code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../dashboard/", $path))),)*] };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "dom.js",
    "first-paint.js",
    "format.js",
    "icon.svg",
    "index.html",
    "keys.js",
    "live.js",
    "main.js",
    "pages/job/actions.js",
    "pages/job/index.js",
    "pages/job/logs.js",
    "pages/job/manifest.js",
    "pages/job/summary.js",
    "pages/job/timeline.js",
    "pages/lists.js",
    "pages/overview.js",
    "pages/queues.js",
    "pages/sign-in.js",
    "parts/chart.js",
    "parts/dialog.js",
    "parts/icons.js",
    "parts/jobs.js",
    "parts/states.js",
    "parts/widgets.js",
    "route.js",
    "shell.js",
    "styles/base.css",
    "styles/pages.css",
    "styles/parts.css",
    "yaml.js",
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let asset = async |Path(path): Path<String>, headers: HeaderMap| serve(&path, &headers);
    Router::new()
        .route("/", get(async |headers: HeaderMap| serve("index.html", &headers)))
        .route("/assets/{*path}", get(asset))
}

fn serve(path: &str, request: &HeaderMap) -> Result<Response> {
    static TAGGED: LazyLock<HashMap<&str, (&str, String)>> = LazyLock::new(|| {
        let tag = |text| format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(text)));
        FILES.iter().map(|&(path, text)| (path, (text, tag(text)))).collect()
    });
    let (text, tag) =
        TAGGED.get(path).ok_or_else(|| Failure::not_found("The dashboard has no such file."))?;
    let headers = [
        (header::CONTENT_TYPE, content_type(path)),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // Browsers ask each time, so that an upgrade never mixes old files with new.
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, tag),
    ];
    let held = request.get(header::IF_NONE_MATCH).and_then(|value| value.to_str().ok());
    Ok(match held.is_some_and(|tags| tags.contains(tag)) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, *text).into_response(),
    })
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

/// A single-sign-on proxy turns a cookie into a token, whichever page made the browser send it.
pub async fn refuse_writes_from_other_sites(request: Request, next: Next) -> Response {
    let site = request.headers().get("sec-fetch-site");
    if request.method().is_safe() || site.is_none_or(|site| site == "same-origin") {
        return next.run(request).await;
    }
    Failure::new(StatusCode::FORBIDDEN, "A page of another site may not change jobs.")
        .into_response()
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    fn files_under(path: PathBuf) -> usize {
        path.read_dir().map_or(1, |all| all.map(|entry| files_under(entry.unwrap().path())).sum())
    }

    #[test]
    fn every_file_is_embedded() {
        assert_eq!(files_under("dashboard".into()), FILES.len());
    }

    #[test]
    fn a_file_is_sent_again_only_if_the_browser_holds_another() {
        let tag_of = |path| serve(path, &HeaderMap::new()).unwrap().headers()[header::ETAG].clone();
        let status = |held| {
            let request = HeaderMap::from_iter([(header::IF_NONE_MATCH, tag_of(held))]);
            serve("main.js", &request).unwrap().status()
        };
        assert_eq!(
            (status("main.js"), status("dom.js")),
            (StatusCode::NOT_MODIFIED, StatusCode::OK)
        );
        assert!(serve("../Cargo.toml", &HeaderMap::new()).is_err());
    }
}
