//! Wrong calls, and calls to what is not there.

use serde_json::json;
use tokio::net::TcpSocket;

use crate::{JOB, run};

/// A port that is ours, and refuses connections for as long as the socket is kept.
fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

#[track_caller]
fn assert_fails(args: &[&str], code: i32, parts: &[&str]) {
    let ran = run(args, JOB);
    assert_eq!((ran.code, &*ran.stdout), (code, ""), "{args:?}: {ran:?}");
    assert!(parts.iter().all(|part| ran.stderr.contains(part)), "{args:?}: {ran:?}");
}

#[test]
fn a_wrong_call_exits_with_2() {
    assert_fails(&["submit"], 2, &["--filename"]);
    assert_fails(&["describe", "jaxjbo/a"], 2, &[r#"did you mean "jaxjob"?"#]);
    assert_fails(&["delete", "jaxjob/a?dryRun=All"], 2, &["lower-case letters"]);
    assert_fails(&["delete", "-l", ""], 2, &["it is empty"]);
    assert_fails(&["list", "--phase", "done"], 2, &["Succeeded"]);
    assert_fails(&["wait", "a", "--timeout", "5"], 2, &["with a unit"]);
}

#[test]
fn a_missing_file_or_kubeconfig_is_named() {
    assert_fails(&["validate", "-f", "absent.yaml"], 1, &["cannot read absent.yaml"]);
    assert_fails(&["list"], 1, &["/nonexistent", "--kubeconfig", "slipway sandbox up"]);
}

#[test]
fn an_unreachable_cluster_is_named_by_every_verb() {
    let (_socket, url) = closed_port();
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let config = json!({
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "users": [{"name": "u", "user": {}}],
        "contexts": [{"name": "away", "context": {"cluster": "c", "user": "u"}}],
    });
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let flags = ["--kubeconfig", kubeconfig.path().to_str().unwrap(), "--context", "away"];
    let named =
        ["describe", "logs", "wait", "suspend", "resume", "delete"].map(|verb| vec![verb, "a"]);
    for call in named.into_iter().chain([vec!["list"], vec!["submit", "-f", "-"]]) {
        let parts = ["cannot reach Kubernetes at", &url, "Connection refused", "--context"];
        assert_fails(&[&flags[..], &call].concat(), 1, &parts);
    }
}

#[test]
fn an_unreachable_server_is_named() {
    let (_socket, url) = closed_port();
    for verb in ["history", "events"] {
        assert_fails(&[verb], 1, &["--url or SLIPWAY_URL"]);
        assert_fails(&[verb, "--url", "localhost:80"], 1, &["must look like https://"]);
        assert_fails(
            &[verb, "--url", &url],
            1,
            &["cannot reach the Slipway server", &url, "--url"],
        );
    }
}

#[test]
fn completions_cover_the_verbs() {
    // Building them also runs clap's own checks on every command.
    let ran = run(&["completions", "bash"], "");
    assert!(ran.code == 0 && ran.stdout.contains("--ignore-not-found"), "{}", ran.stderr);
}
