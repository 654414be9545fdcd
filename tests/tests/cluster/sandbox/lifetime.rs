//! However a sandbox starts and ends, it stays isolated and leaves nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use slipway_sandbox::{Access, Options, Sandbox};
use slipway_tests::{
    Cluster, Private, Shape, Store, eventually, options, run, slipway_binary, soon, unique_name,
};

use super::{
    Down, assert_nothing_left, await_no_processes, cgroups_of, dir_of, host_settings, processes_of,
    sandbox_command,
};

const WEB: &str = "
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  containers:
    - name: web
      image: busybox
      command: [sh, -c, 'echo hello >/tmp/index.html && exec httpd -f -h /tmp']
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: web}, ports: [{port: 80}]}
---
apiVersion: v1
kind: Pod
metadata: {name: visitor}
spec:
  restartPolicy: Never
  containers:
    - name: visitor
      image: alpine:3.10
      command: [sh, -c, 'until timeout 2 wget -qO- web 2>/dev/null; do sleep 0.2; done']
";

async fn serve_a_page(cluster: &Cluster) {
    cluster.apply(WEB).await;
    assert!(cluster.log_of_succeeded("visitor").await.ends_with("hello\n"));
}

fn send(signal: &str, pid: &str) {
    assert!(
        Command::new("sh").args(["-c", "kill -s $0 $1", signal, pid]).status().unwrap().success()
    );
}

#[tokio::test]
async fn a_second_sandbox_runs_pods_beside_the_first_and_leaves_nothing() {
    let before = host_settings();
    let name = unique_name();
    let _down = Down(sandbox_command(&name, &["down"]));
    run(sandbox_command(&name, &["up", "--no-serve"]), "").await.success();
    let access = Access::find(&name).unwrap();
    let (first, second) = (Cluster::shared().await, Cluster::join(access.clone()).await);
    tokio::join!(serve_a_page(&first), serve_a_page(&second));
    assert!(first.get(&format!("namespace/{}", second.namespace)).await.is_err());
    assert!(processes_of(&name).iter().any(|line| line.starts_with("httpd")));
    assert_ne!(cgroups_of(&name), "");

    let privileged =
        second.kubectl(&["run", "p", "--image=busybox", "--privileged", "--dry-run=server"]);
    assert!(privileged.await.stderr.contains("disallowed by cluster policy"));
    let again = run(sandbox_command(&name, &["up", "--no-serve"]), "").await;
    assert!(again.code == Some(1) && again.stderr.contains("already up"), "{again:?}");
    let script = "kubectl get node/node -o name; exit 7";
    let exec = run(sandbox_command(&name, &["exec", "--", "sh", "-c", script]), "").await;
    assert_eq!((exec.code, exec.stdout.as_str()), (Some(7), "node/node\n"));

    run(sandbox_command(&name, &["down"]), "").await.success();
    assert_nothing_left(&name).await;
    assert!(async_nats::connect(&access.nats_url).await.is_err());
    assert_eq!(host_settings(), before);
}

#[tokio::test]
async fn a_failed_start_says_why_and_leaves_nothing() {
    let options = Options { slipway: "/bin/false".into(), ..options(Shape::Node) };
    let error = Sandbox::start(options.clone()).await.err().unwrap();
    assert!(error.to_string().contains("`slipway crds` failed"), "{error:#}");
    assert_nothing_left(&options.name).await;
}

#[tokio::test]
async fn ctrl_c_during_the_start_leaves_nothing() {
    let name = unique_name();
    let _down = Down(sandbox_command(&name, &["down"]));
    let mut up = tokio::process::Command::from(sandbox_command(&name, &["up"]));
    let mut up = up.stderr(Stdio::null()).spawn().unwrap();
    let log = dir_of(&name).join("logs/kube-apiserver.log");
    eventually("the API server to start", async || Ok(fs::metadata(&log)?)).await;
    send("INT", &up.id().unwrap().to_string());
    assert_eq!(soon("`up` to end", up.wait()).await.unwrap().code(), Some(130));
    assert_nothing_left(&name).await;
}

#[tokio::test]
async fn a_sandbox_dies_with_its_owner_and_down_clears_the_rest() {
    for flags in [&["up", "--no-serve"][..], &["up", "--no-serve", "--api-only"]] {
        let name = unique_name();
        let _down = Down(sandbox_command(&name, &["down"]));
        run(sandbox_command(&name, flags), "").await.success();
        if !flags.contains(&"--api-only") {
            serve_a_page(&Cluster::join(Access::find(&name).unwrap()).await).await;
        }
        send("KILL", &fs::read_to_string(dir_of(&name).join("owner")).unwrap());
        await_no_processes(&name).await;
        run(sandbox_command(&name, &["down"]), "").await.success();
        assert_nothing_left(&name).await;
    }
}

#[tokio::test]
async fn only_the_node_needs_root() {
    // The checkout may be in root's home.
    let home = tempfile::tempdir_in("/var/tmp").unwrap();
    fs::set_permissions(home.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let binary = home.path().join("slipway");
    fs::copy(slipway_binary(), &binary).unwrap();
    let name = unique_name();
    let as_nobody = |args: &[&str]| {
        let mut command = Command::new(&binary);
        command.arg("sandbox").args(args).uid(65534).gid(65534).current_dir(home.path());
        command.env("HOME", home.path()).env("SLIPWAY_SANDBOX", &name);
        command.env("SLIPWAY_CACHE_DIR", slipway_sandbox::cache_dir().unwrap());
        command
    };
    let _down = Down(as_nobody(&["down"]));

    let refused = run(as_nobody(&["up"]), "").await;
    assert!(refused.code == Some(1) && refused.stderr.contains("--api-only"), "{refused:?}");
    run(as_nobody(&["up", "--api-only", "--no-serve"]), "").await.success();
    let crds = run(as_nobody(&["exec", "--", "kubectl", "get", "crds"]), "").await.success();
    assert!(crds.contains("pytorchjobs.kubeflow.org"), "{crds}");
}

#[tokio::test]
async fn stores_come_back_with_their_data_unless_wiped() {
    let mut private = Private::start(Shape::ApiOnly).await;
    let url = private.access.nats_url.clone();
    let jetstream = async || async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
    jetstream().await.create_stream("KEPT").await.unwrap();
    for store in [Store::Nats, Store::Postgres] {
        private.sandbox.stop_store(store).await;
    }
    assert!(async_nats::connect(&url).await.is_err());
    for store in [Store::Nats, Store::Postgres] {
        private.sandbox.start_store(store).await.unwrap();
    }
    jetstream().await.get_stream("KEPT").await.unwrap();
    private.sandbox.wipe_jetstream().await.unwrap();
    assert!(jetstream().await.get_stream("KEPT").await.is_err());
}
