//! What the release workflow assumes.

use crate::tools::{CHART, repository};

#[test]
fn every_package_has_the_same_version() {
    let version = env!("CARGO_PKG_VERSION");
    for (file, line) in [
        (&*format!("{CHART}/Chart.yaml"), format!("version: {version}")),
        (&*format!("{CHART}/Chart.yaml"), format!("appVersion: {version}")),
        ("sdk/python/pyproject.toml", format!("version = \"{version}\"")),
        ("docker-compose.yml", format!("  image: slipway:{version}")),
    ] {
        let text = std::fs::read_to_string(repository(file)).unwrap();
        assert!(text.lines().any(|it| it == line), "{file} lacks {line:?}");
    }
}
