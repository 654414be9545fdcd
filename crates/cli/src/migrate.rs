//! `slipway migrate`: brings the database's schema up to date.

pub use slipway_store::Settings as Args;
use slipway_store::Store;

pub async fn run(args: &Args) -> anyhow::Result<()> {
    // All clusters share one schema, so the cluster name is left empty.
    Store::open(args, "")?.migrate().await?;
    eprintln!("The database at {} is up to date.", args.database_url);
    Ok(())
}
