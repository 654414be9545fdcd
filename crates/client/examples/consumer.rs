//! Prints each job's events as they happen, and resumes after the last one that it handled.
//!
//! ```sh
//! cargo run -p slipway-client --example consumer -- NAMESPACE CURSOR_FILE
//! ```
//!
//! It calls the server at `SLIPWAY_URL`, with `SLIPWAY_TOKEN` or else the kubeconfig's token.

use std::pin::pin;
use std::{env, fs, io};

use futures::StreamExt;
use slipway_client::{Credentials, EventFilter, Server, kube};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (Some(namespace), Some(cursor_file)) = (env::args().nth(1), env::args().nth(2)) else {
        return Err("usage: consumer NAMESPACE CURSOR_FILE".into());
    };
    let credentials = match env::var("SLIPWAY_TOKEN") {
        Ok(token) => Credentials::token(&token)?,
        Err(_) => Credentials::from_kubeconfig(&kube::Config::infer().await?)?,
    };
    let url = env::var("SLIPWAY_URL").map_err(|_| "set SLIPWAY_URL")?;

    let mut filter = EventFilter::default();
    filter.namespace = Some(namespace);
    filter.follow = true;
    filter.cursor = match fs::read_to_string(&cursor_file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Some(0),
        saved => Some(saved?.trim().parse()?),
    };
    let mut events = pin!(Server::new(&url, credentials)?.events(filter).await?);
    while let Some(next) = events.next().await {
        match next {
            Ok((cursor, event)) => {
                println!("{} #{} {}", event.subject, event.data.sequence, event.name());
                // Saved after the work, so that a crash repeats an event and never skips one.
                let temporary = format!("{cursor_file}.new");
                fs::write(&temporary, cursor.to_string())?;
                fs::rename(&temporary, &cursor_file)?;
            }
            Err(error) if error.is_transient() => eprintln!("reconnecting: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
