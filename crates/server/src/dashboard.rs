//! The dashboard: the files in `dashboard/`, served as they are from inside the binary.

use axum::Router;
use axum::extract::{Path, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rust_embed::Embed;

use crate::problem::{Failure, Result};

/// The Content-Security-Policy: load only from this server, and never turn a string into markup or
/// code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

#[derive(Embed)]
#[folder = "dashboard"]
struct Assets;

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let asset = async |Path(path): Path<String>, headers: HeaderMap| serve(&path, &headers);
    Router::new()
        .route("/", get(async |headers: HeaderMap| serve("index.html", &headers)))
        .route("/assets/{*path}", get(asset))
}

fn serve(path: &str, request: &HeaderMap) -> Result<Response> {
    let file =
        Assets::get(path).ok_or_else(|| Failure::not_found("The dashboard has no such file."))?;
    let etag = format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(file.metadata.sha256_hash()));
    let mime_type = file.metadata.mimetype();
    let charset = if mime_type.starts_with("text/") { "; charset=utf-8" } else { "" };
    let content_type = format!("{mime_type}{charset}");
    let headers = [
        (header::CONTENT_TYPE, content_type.as_str()),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // Browsers revalidate each time, so that an upgrade never mixes old files with new.
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &etag),
    ];
    let cached = request.get(header::IF_NONE_MATCH).and_then(|value| value.to_str().ok());
    Ok(match cached.is_some_and(|etags| etags.contains(&etag)) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, file.data).into_response(),
    })
}

/// Prevents cross-site request forgery. A single-sign-on proxy turns a cookie into a token,
/// whichever page made the browser send it.
pub async fn refuse_writes_from_other_sites(request: Request, next: Next) -> Response {
    let site = request.headers().get("sec-fetch-site");
    if request.method().is_safe() || site.is_none_or(|site| site == "same-origin") {
        return next.run(request).await;
    }
    Failure::forbidden("A page of another site may not change jobs.").into_response()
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
        assert_eq!(files_under("dashboard".into()), Assets::iter().count());
    }

    #[test]
    fn each_type_of_file_is_sent_with_its_content_type_and_the_security_headers() {
        for (path, content_type) in [
            ("index.html", "text/html; charset=utf-8"),
            ("main.js", "text/javascript; charset=utf-8"),
            ("styles/base.css", "text/css; charset=utf-8"),
            ("icon.svg", "image/svg+xml"),
        ] {
            let response = serve(path, &HeaderMap::new()).unwrap();
            let headers = response.headers();
            assert_eq!(headers[header::CONTENT_TYPE], content_type);
            assert_eq!(headers[header::CONTENT_SECURITY_POLICY], POLICY);
            assert_eq!(headers[header::X_CONTENT_TYPE_OPTIONS], "nosniff");
            assert_eq!(headers[header::REFERRER_POLICY], "no-referrer");
        }
    }

    #[test]
    fn a_file_is_sent_again_only_if_the_browser_holds_another() {
        let tag_of = |path| serve(path, &HeaderMap::new()).unwrap().headers()[header::ETAG].clone();
        let status = |cached| {
            let request = HeaderMap::from_iter([(header::IF_NONE_MATCH, tag_of(cached))]);
            serve("main.js", &request).unwrap().status()
        };
        assert_eq!(
            (status("main.js"), status("dom.js")),
            (StatusCode::NOT_MODIFIED, StatusCode::OK)
        );
        assert!(serve("../Cargo.toml", &HeaderMap::new()).is_err());
    }
}
