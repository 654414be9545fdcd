//! `slipway helper`: commands for the chart and the compose file, since the image has no shell.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use clap::CommandFactory;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;

use crate::connection::status_code;
use crate::output::Encoding;
use crate::{Cli, terminal};

#[derive(clap::Subcommand)]
pub enum Helper {
    /// Make a Secret with a random password under each key, unless it exists
    Passwords { secret: String, keys: Vec<String> },
    /// Print the flags of each service, which are the keys that the chart's `settings` may have
    Settings,
    /// Succeed if the service in this container is ready
    Ready {
        #[arg(long, env = "SLIPWAY_LISTEN")]
        listen: std::net::SocketAddr,
    },
    /// Connect the compose file's containers to the cluster
    Compose(crate::compose::Args),
}

pub async fn run(helper: Helper) -> anyhow::Result<()> {
    match helper {
        Helper::Passwords { secret, keys } => make_passwords(&secret, keys).await?,
        Helper::Settings => print_settings()?,
        Helper::Compose(args) => crate::compose::run(args).await?,
        Helper::Ready { listen } => {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
            let reply =
                client.get(format!("http://127.0.0.1:{}/readyz", listen.port())).send().await?;
            ensure!(reply.status().is_success(), "{}", reply.text().await?);
        }
    }
    Ok(())
}

fn print_settings() -> anyhow::Result<()> {
    let cli = Cli::command();
    let mut settings = BTreeMap::<_, BTreeSet<_>>::new();
    let serve = cli.find_subcommand("serve").context("there is no `slipway serve`")?;
    for service in serve.get_subcommands().filter(|service| service.get_name() != "all") {
        for argument in service.get_arguments() {
            let Some(flag) = argument.get_long() else { continue };
            // The chart passes each setting as this variable.
            let variable = format!("SLIPWAY_{}", flag.to_uppercase().replace('-', "_"));
            ensure!(argument.get_env() == Some(variable.as_ref()), "--{flag} lacks {variable}");
            settings.entry(service.get_name()).or_default().insert(flag);
        }
    }
    terminal::print("# The flags of each service. Written by `slipway helper settings`.")?;
    Encoding::Yaml.print(&settings)
}

async fn make_passwords(name: &str, keys: Vec<String>) -> anyhow::Result<()> {
    // 122 bits from the system's generator, in characters that need no quoting anywhere.
    let password = |key| (key, uuid::Uuid::new_v4().simple().to_string());
    let mut secret =
        Secret { string_data: Some(keys.into_iter().map(password).collect()), ..Secret::default() };
    secret.metadata.name = Some(name.to_owned());
    let secrets = Api::default_namespaced(kube::Client::try_default().await?);
    match secrets.create(&PostParams::default(), &secret).await {
        Ok(_) => terminal::print_status(&format!("secret {name} created")),
        Err(error) if status_code(&error) == Some(409) => {
            terminal::print_status(&format!("secret {name} kept"))
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
