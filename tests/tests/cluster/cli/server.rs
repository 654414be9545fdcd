//! What the commands say when the server cannot answer.

use anyhow::ensure;
use slipway_tests::{Private, Shape, Store, eventually, run, slipway_binary};

use super::{assert_has, assert_refused};

#[tokio::test]
async fn a_missing_token_or_store_is_named() {
    let mut cluster = Private::start(Shape::ApiOnly).await;
    let server = cluster.serve("server", &[]).await;
    let url = format!("--url={}", server.url);

    let history_as = async |user: serde_json::Value| {
        let kubeconfig = cluster.kubeconfig_of(|it| *it = user);
        let mut command = cluster.command(slipway_binary(), &["history", &url]);
        command.env_remove("SLIPWAY_TOKEN").env("KUBECONFIG", kubeconfig.path());
        run(command, "").await
    };
    let with_token = history_as(serde_json::json!({"token": cluster.access.token})).await;
    assert_has(&with_token.stderr, &["No jobs found"]);
    let certificate = serde_json::json!({"client-certificate": "a.crt", "client-key": "a.key"});
    assert_refused(&history_as(certificate).await, &["kubectl create token", "--token"]);
    assert_refused(&cluster.slipway(&["history", &url, "--token=wrong"]).await, &["401"]);

    cluster.sandbox.stop_store(Store::Nats).await;
    eventually("the server to miss NATS", async || {
        let events = ["events", "--follow", &url];
        let output =
            tokio::time::timeout(std::time::Duration::from_secs(5), cluster.slipway(&events))
                .await?;
        ensure!(output.code == Some(1) && output.stderr.contains("NATS"), "{output:?}");
        Ok(())
    })
    .await;
    cluster.sandbox.stop_store(Store::Postgres).await;
    assert_refused(&cluster.slipway(&["history", &url]).await, &["Postgres"]);
}
