//! NATS, Postgres and the registry.

use std::time::Duration;

use slipway_runtime::bus;
use slipway_store::Store;

use super::{Args, Finding, Findings, Install};

/// Earlier 2.10 releases can lose a stream.
const SOUND_NATS: [u32; 3] = [2, 10, 23];

pub async fn nats(args: &Args, install: &Install) -> Findings {
    let Some(url) = &args.nats_url else { return Ok(vec![as_told(install, "nats", "--nats-url")]) };
    let finding = match bus::probe(url, args.nats_ca.as_deref()).await {
        Err(error) => Finding::broken(
            format!("{url}: {error:#}"),
            "Check the address and credentials, and that the account has JetStream.",
        ),
        Ok(version) if is_sound(&version) => Finding::fine(format!("{url} runs {version}")),
        Ok(version) => Finding::doubtful(format!("{url} runs {version}"), "Use 2.10.23 or later."),
    };
    Ok(vec![finding])
}

fn is_sound(version: &str) -> bool {
    version.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).ge(SOUND_NATS)
}

pub async fn postgres(args: &Args, install: &Install) -> Findings {
    let Some(url) = &args.database_url else {
        return Ok(vec![as_told(install, "postgres", "--database-url")]);
    };
    let settings = slipway_store::Settings { database_url: url.clone() };
    let finding = match async { Store::open(&settings, "")?.probe().await }.await {
        Ok(()) => Finding::fine(format!("{url} has Slipway's tables")),
        Err(error) => Finding::broken(error.to_string(), "Mend that, and run `slipway migrate`."),
    };
    Ok(vec![finding])
}

/// The status service uses both stores, with the credentials and routes that matter.
fn as_told(install: &Install, store: &str, flag: &str) -> Finding {
    match install.named("status").and_then(|status| status.says_of(store)) {
        Some("ok") => Finding::fine("the status service reaches it"),
        Some(trouble) => Finding::broken(
            trouble,
            format!("Check the pod and volume of {store}, or the Secret in {store}.external."),
        ),
        None => Finding::doubtful("not checked: no service answers", format!("Pass {flag}.")),
    }
}

pub async fn registry(args: &Args, install: &Install) -> Findings {
    let builder = install.named("builder");
    let Some(server) = args.registry.as_deref().or_else(|| builder?.flag("REGISTRY")) else {
        return Ok(vec![match builder {
            Some(_) => Finding::doubtful("none is set, so builds wait", "Set builder.registry."),
            None => Finding::fine("none is needed without a builder"),
        }]);
    };
    let (scheme, rest) = server.split_once("://").unwrap_or(("https", server));
    let host = rest.split('/').next().unwrap_or(rest);
    let client = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
    let trouble = match client.get(format!("{scheme}://{host}/v2/")).send().await {
        Ok(reply) if matches!(reply.status().as_u16(), 200 | 401) => {
            return Ok(vec![Finding::fine(format!("{host} answers; no login was tried"))]);
        }
        Ok(reply) => format!("{host} answers {}, as no registry would", reply.status()),
        Err(error) => format!("{host}: {}", anyhow::anyhow!(error).root_cause()),
    };
    let remedy = "Check its address; one without TLS starts with http://.";
    Ok(vec![match args.registry {
        Some(_) => Finding::broken(trouble, remedy),
        None => Finding::doubtful(trouble, format!("{remedy} The cluster may still reach it.")),
    }])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        let sound = ["2.9.25", "2.10.3", "2.10.23", "2.11.0-dev"].map(is_sound);
        assert_eq!(sound, [false, false, true, true]);
    }
}
