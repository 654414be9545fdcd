//! NATS, Postgres and the registry.

use std::time::Duration;

use slipway_runtime::bus;
use slipway_store::{DatabaseInfo, Error, Store};

use super::{Args, Finding, Findings, Install};

/// The releases that have passed the tests. Later patches of each count too.
const TESTED_NATS: [[u32; 3]; 2] = [[2, 15, 1], [2, 10, 27]];
const TESTED_POSTGRES: [i32; 2] = [18, 15];

pub async fn nats(args: &Args, install: &Install) -> Findings {
    let Some(url) = &args.nats_url else {
        return Ok(vec![reported_by_status_service(install, "nats", "--nats-url")]);
    };
    let finding = match bus::probe(url, &args.nats_files).await {
        Err(error) => Finding::failure(
            format!("{url}: {error:#}"),
            "Check the address and credentials, and that the account has JetStream.",
        ),
        Ok(version) if is_tested(&version) => Finding::ok(format!("{url} runs {version}")),
        Ok(version) => Finding::warning(
            format!("{url} runs {version}, which is untested"),
            "Use 2.15 from 2.15.1, or 2.10 from 2.10.27.",
        ),
    };
    Ok(vec![finding])
}

fn is_tested(version: &str) -> bool {
    let numbers: Result<Vec<u32>, _> = version.split('.').map(str::parse).collect();
    let Ok(&[major, minor, patch]) = numbers.as_deref() else { return false };
    TESTED_NATS.iter().any(|tested| tested[..2] == [major, minor] && tested[2] <= patch)
}

pub async fn postgres(args: &Args, install: &Install) -> Findings {
    let Some(url) = &args.database_url else {
        return Ok(vec![reported_by_status_service(install, "postgres", "--database-url")]);
    };
    let settings = slipway_store::Settings { database_url: url.clone() };
    let finding = match async { Store::open(&settings, "")?.probe().await }.await {
        Ok(DatabaseInfo { major_version, .. }) if TESTED_POSTGRES.contains(&major_version) => {
            Finding::ok(format!("{url} runs {major_version} and has Slipway's tables"))
        }
        Ok(DatabaseInfo { major_version, .. }) => Finding::warning(
            format!("{url} runs {major_version}, which is untested"),
            "Use Postgres 18 or 15.",
        ),
        Err(error @ Error::NewerSchema { .. }) => Finding::failure(
            error.to_string(),
            "Use the `slipway` of the release that is installed.",
        ),
        Err(error) => Finding::failure(error.to_string(), "Mend that, and run `slipway migrate`."),
    };
    Ok(vec![finding])
}

/// Asks the status service, which uses both stores from inside the cluster with the real
/// credentials.
fn reported_by_status_service(install: &Install, store: &str, flag: &str) -> Finding {
    match install.named("status").and_then(|status| status.readiness_of(store)) {
        Some("ok") => {
            Finding::ok(format!("the status service reaches it; {flag} would check its version"))
        }
        Some(problem) => Finding::failure(
            problem,
            format!("Check the pod and volume of {store}, or the Secret in {store}.external."),
        ),
        None => Finding::warning("not checked: no service answers", format!("Pass {flag}.")),
    }
}

pub async fn registry(args: &Args, install: &Install) -> Findings {
    let builder = install.named("builder");
    let Some(server) = args.registry.as_deref().or_else(|| builder?.flag("REGISTRY")) else {
        return Ok(vec![match builder {
            Some(_) => Finding::warning("none is set, so builds wait", "Set builder.registry."),
            None => Finding::ok("none is needed without a builder"),
        }]);
    };
    let (scheme, rest) = server.split_once("://").unwrap_or(("https", server));
    let host = match rest.split('/').next().unwrap_or(rest) {
        // `docker.io` in image names is Docker's web site, not its registry.
        "docker.io" => "registry-1.docker.io",
        host => host,
    };
    let client = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
    let problem = match client.get(format!("{scheme}://{host}/v2/")).send().await {
        Ok(reply) if matches!(reply.status().as_u16(), 200 | 401) => {
            return Ok(vec![Finding::ok(format!("{host} answers; no login was tried"))]);
        }
        Ok(reply) => format!("{host} answers {}, as no registry would", reply.status()),
        Err(error) => format!("{host}: {}", anyhow::anyhow!(error).root_cause()),
    };
    let remedy = "Check its address; one without TLS starts with http://.";
    Ok(vec![match args.registry {
        Some(_) => Finding::failure(problem, remedy),
        None => Finding::warning(problem, format!("{remedy} The cluster may still reach it.")),
    }])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tested_series_of_nats_are_approved() {
        for version in ["2.10.27", "2.10.29", "2.15.1", "2.15.10"] {
            assert!(is_tested(version), "{version}");
        }
        for version in ["2.9.30", "2.10.3", "2.12.4", "2.15.0", "2.15.2-RC.1", "2.16.1", ""] {
            assert!(!is_tested(version), "{version}");
        }
    }
}
