//! Turns the user's kubeconfig into one that works in a container.

use anyhow::{Context, Result, bail, ensure};
use kube::config::Kubeconfig;
use reqwest::Url;

use super::tunnel;

const FLATTEN: &str = "Give SLIPWAY_KUBECONFIG a file that holds the output of `kubectl config view --minify --flatten`.";

/// Keeps one context, so that no container holds the credentials of the user's other clusters.
pub fn minify(mut all: Kubeconfig, context: Option<&str>) -> Result<Kubeconfig> {
    let name = context.map(str::to_owned).or(all.current_context).filter(|name| !name.is_empty());
    let name = name.context("the kubeconfig has no current context; set SLIPWAY_CONTEXT")?;
    let known = Vec::from_iter(all.contexts.iter().map(|it| &*it.name)).join(", ");
    all.contexts.retain(|it| it.name == name);
    let chosen = all.contexts.first().and_then(|it| it.context.as_ref());
    let chosen = chosen
        .with_context(|| format!("the kubeconfig has no context {name:?}; it has: {known}"))?;
    all.clusters.retain(|it| it.name == chosen.cluster);
    all.auth_infos.retain(|it| Some(&it.name) == chosen.user.as_ref());
    let Kubeconfig { clusters, auth_infos, contexts, .. } = all;
    let current_context = Some(name);
    let one = Kubeconfig { clusters, auth_infos, contexts, current_context, ..Default::default() };
    check_self_contained(&one).map(|()| one)
}

fn check_self_contained(kubeconfig: &Kubeconfig) -> Result<()> {
    let cluster = kubeconfig.clusters.first().and_then(|it| it.cluster.clone()).unwrap_or_default();
    let user = kubeconfig.auth_infos.first().and_then(|it| it.auth_info.clone());
    let user = user.unwrap_or_default();
    if let Some(plugin) = user.exec {
        bail!(
            "the kubeconfig logs in by running {}, which the containers lack. Give \
             SLIPWAY_KUBECONFIG one with a service account's token, as docs/compose.md shows.",
            plugin.command.unwrap_or_default()
        );
    }
    let files = [
        ("certificate-authority", cluster.certificate_authority),
        ("client-certificate", user.client_certificate),
        ("client-key", user.client_key),
    ];
    for (field, file) in files {
        ensure!(file.is_none(), "the containers cannot see the file that {field} names. {FLATTEN}");
    }
    ensure!(
        user.token_file.is_none(),
        "the containers cannot see the file that tokenFile names. Put its content under `token`."
    );
    Ok(())
}

/// A container has a loopback of its own, so a server on the host's is reached by the tunnel.
/// Returns the address at which the tunnel is to end, if it is needed.
pub fn route(kubeconfig: &mut Kubeconfig) -> Result<Option<String>> {
    let cluster = kubeconfig.clusters.first_mut().and_then(|it| it.cluster.as_mut());
    let cluster = cluster.context("the kubeconfig lacks its context's cluster")?;
    // With a proxy, the client connects to the proxy instead, and TLS does not verify the proxy's
    // name.
    let is_proxied = cluster.proxy_url.as_ref().is_some_and(|url| !url.is_empty());
    let dialled = if is_proxied { &mut cluster.proxy_url } else { &mut cluster.server };
    let dialled = dialled.as_mut().context("the kubeconfig's cluster has no server")?;
    let mut url = Url::parse(dialled).context("the kubeconfig's server is no URL")?;
    let host = url.host_str().unwrap_or_default().to_owned();
    let name = host.trim_matches(['[', ']']);
    let is_local = match name.parse::<std::net::IpAddr>() {
        // k3d writes 0.0.0.0.
        Ok(address) => address.is_loopback() || address.is_unspecified(),
        Err(_) => name == "localhost",
    };
    if !is_local {
        return Ok(None);
    }
    let port = url.port_or_known_default().context("the kubeconfig's proxy-url has no port")?;
    url.set_host(Some(tunnel::HOST))?;
    url.set_port(Some(tunnel::PORT)).ok().context("the kubeconfig's server takes no port")?;
    *dialled = url.as_str().trim_end_matches('/').to_owned();
    if !is_proxied {
        cluster.tls_server_name.get_or_insert_with(|| name.to_owned());
    }
    Ok(Some(format!("{host}:{port}")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn two_contexts(cluster: Value, user: Value) -> Kubeconfig {
        let context = |name| json!({"name": name, "context": {"cluster": name, "user": name}});
        let other = json!({"name": "prod", "cluster": {"server": "https://prod.example.com"}});
        let file = json!({
            "current-context": "dev",
            "contexts": [context("prod"), context("dev")],
            "clusters": [other, {"name": "dev", "cluster": cluster}],
            "users": [{"name": "prod", "user": {"token": "p"}}, {"name": "dev", "user": user}],
        });
        serde_json::from_value(file).unwrap()
    }

    fn routed(cluster: Value) -> (Option<String>, Value) {
        let mut one = minify(two_contexts(cluster, json!({"token": "d"})), None).unwrap();
        (route(&mut one).unwrap(), json!(one.clusters[0].cluster))
    }

    #[test]
    fn only_the_chosen_context_is_kept() {
        let all = || two_contexts(json!({"server": "https://dev"}), json!({"token": "d"}));
        let kept = |context| json!(minify(all(), context).unwrap()).to_string();
        assert!(kept(None).contains(r#""token":"d""#) && !kept(None).contains("prod"));
        assert!(
            kept(Some("prod")).contains(r#""token":"p""#) && !kept(Some("prod")).contains("dev")
        );
        let error = minify(all(), Some("test")).unwrap_err().to_string();
        assert_eq!(error, r#"the kubeconfig has no context "test"; it has: prod, dev"#);
    }

    #[test]
    fn what_a_container_lacks_is_named() {
        for (cluster, user, named) in [
            (json!({}), json!({"exec": {"command": "aws"}}), "running aws"),
            (json!({"certificate-authority": "/ca"}), json!({}), "certificate-authority"),
            (json!({}), json!({"client-certificate": "/crt"}), "client-certificate"),
            (json!({}), json!({"client-key": "/key"}), "client-key"),
            (json!({}), json!({"tokenFile": "/token"}), "tokenFile"),
        ] {
            let error = minify(two_contexts(cluster, user), None).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn a_server_on_loopback_goes_through_the_tunnel_and_keeps_its_name() {
        for (server, end, name) in [
            ("https://127.0.0.1:40123", "127.0.0.1:40123", "127.0.0.1"),
            ("https://0.0.0.0:6550/", "0.0.0.0:6550", "0.0.0.0"),
            ("https://[::1]:6443", "[::1]:6443", "::1"),
            ("https://LOCALHOST", "localhost:443", "localhost"),
        ] {
            let inside = json!({"server": "https://tunnel:6443", "tls-server-name": name});
            assert_eq!(routed(json!({"server": server})), (Some(end.to_owned()), inside));
        }
        let (_, named) = routed(json!({"server": "https://localhost/k8s", "tls-server-name": "a"}));
        assert_eq!(named, json!({"server": "https://tunnel:6443/k8s", "tls-server-name": "a"}));
    }

    #[test]
    fn so_does_a_proxy_on_loopback_and_nothing_else() {
        let proxied = |proxy| json!({"server": "https://127.0.0.1:6443", "proxy-url": proxy});
        assert_eq!(
            routed(proxied("socks5://localhost:1080")),
            (Some("localhost:1080".to_owned()), proxied("socks5://tunnel:6443"))
        );
        for far in [proxied("http://proxy:3128"), json!({"server": "https://api.example.com"})] {
            assert_eq!(routed(far.clone()), (None, far));
        }
    }
}
