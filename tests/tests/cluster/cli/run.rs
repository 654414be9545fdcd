//! `slipway run`, with real PyTorch.

use std::fs;

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, eventually};
use tempfile::TempDir;

use super::{KUBEFLOW, assert_has, assert_refused, job, submit};

/// A folder with `train.py` and this many bytes that do not compress, and the script's path.
fn folder(script: &str, noise: usize) -> (TempDir, String) {
    let folder = TempDir::new().unwrap();
    let mut bytes = vec![0; noise];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::write(folder.path().join("noise"), bytes).unwrap();
    let path = folder.path().join("train.py");
    fs::write(&path, script).unwrap();
    (folder, path.display().to_string())
}

async fn parts(cluster: &Cluster) -> Vec<Value> {
    let listed = cluster.kubectl(&["get", "configmaps", "-l", "slipway.dev/code-part", "-o=json"]);
    let mut listed: Value = serde_json::from_str(&listed.await.success()).unwrap();
    serde_json::from_value(listed["items"].take()).unwrap()
}

async fn until_no_part_is_left(cluster: &Cluster) {
    eventually("the ConfigMaps to go", async || {
        ensure!(parts(cluster).await.is_empty());
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn each_job_runs_the_code_of_its_submission_and_so_does_its_rerun() {
    let cluster = Cluster::shared().await;
    cluster.provide("pytorch").await;
    let (folder, script) = folder("print('first version')", 400_000);
    let run = async |name: &str| {
        cluster.slipway(&["run", &script, "--name", name, "--after=gate", "-l=sweep=a"]).await
    };
    assert_eq!(run("one").await.success(), "pytorchjob.kubeflow.org/one created\n");
    fs::write(&script, "print('second version')").unwrap();
    run("two").await.success();
    assert_refused(&run("two").await, &["already exists"]);
    assert_eq!(parts(&cluster).await.len(), 6);
    assert_eq!(cluster.get("pods").await.unwrap()["items"], json!([]));

    submit(&cluster, &[job(KUBEFLOW, "gate", 1, "true")], &[]).await.success();
    cluster.slipway(&["wait", "-l", "sweep=a"]).await.success();
    let logs = cluster.slipway(&["logs", "-l", "sweep=a"]).await.success();
    assert_has(&logs, &["[one/master-0] first version", "[two/master-0] second version"]);

    cluster.slipway(&["delete", "-l", "sweep=a"]).await.success();
    until_no_part_is_left(&cluster).await;
    let described = cluster.slipway(&["describe", "one"]).await.success();
    assert_has(&described, &["Code:          sha256:", "After:         tfjob/gate", "Lineage:"]);
    let copy = folder.path().join("copy");
    cluster.slipway(&["code", "one", "--to", copy.to_str().unwrap()]).await.success();
    assert_eq!(fs::read_to_string(copy.join("train.py")).unwrap(), "print('first version')");

    cluster.slipway(&["rerun", "one", "--wait"]).await.success();
    assert_has(&cluster.slipway(&["logs", "one"]).await.success(), &["first version"]);
    assert_eq!(parts(&cluster).await.len(), 3);
}

#[tokio::test]
async fn a_run_whose_parts_do_not_all_fit_leaves_nothing() {
    let cluster = Cluster::shared().await;
    // Each part passes the dry run, which counts it alone.
    cluster.kubectl(&["create", "quota", "few", "--hard=configmaps=3"]).await.success();
    eventually("the quota to be counted", async || {
        ensure!(cluster.get("quota/few").await?["status"]["used"].is_object());
        Ok(())
    })
    .await;
    let (_folder, script) = folder("", 800_000);
    assert_refused(&cluster.slipway(&["run", &script]).await, &["exceeded quota"]);
    assert!(parts(&cluster).await.is_empty());
    assert_eq!(cluster.get("pytorchjobs.kubeflow.org").await.unwrap()["items"], json!([]));
}

mod slow {
    use super::*;

    #[tokio::test]
    async fn the_printed_manifests_train_on_two_workers_with_the_arguments_as_typed() {
        let cluster = Cluster::shared().await;
        cluster.provide("pytorch").await;
        let program = "import json, os, sys, torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(json.dumps([total.item(), os.path.getsize('noise'), os.environ['A'], *sys.argv[1:]]))
dist.destroy_process_group()";
        let (_folder, script) = folder(program, 400_000);
        let args = ["--r", "3e-4", "no", "0644", "$(A) $$ ${local_rank}", "'; a\n b #", "", "--"];
        let run = ["run", &script, "--name=ddp", "--workers=2", "--env=A=$(B)", "--dry-run", "--"];
        let printed = cluster.slipway(&[&run[..], &args].concat()).await.success();
        assert!(parts(&cluster).await.is_empty());

        cluster.apply(&printed).await;
        cluster.slipway(&["wait", "ddp"]).await.success();
        let log = cluster.slipway(&["logs", "ddp", "--replica=master-0"]).await.success();
        let seen = log.lines().find_map(|line| serde_json::from_str::<Vec<Value>>(line).ok());
        let seen = seen.unwrap_or_else(|| panic!("{log}"));
        assert_eq!(seen[..3], [json!(3), json!(400_000), json!("$(B)")]);
        assert_eq!(seen[3..], args);
        cluster.slipway(&["delete", "ddp"]).await.success();
        until_no_part_is_left(&cluster).await;

        cluster.slipway_with_input(&["submit", "-f", "-"], &printed).await.success();
        let uid =
            cluster.get("pytorchjob.kubeflow.org/ddp").await.unwrap()["metadata"]["uid"].take();
        let owners = parts(&cluster).await.into_iter();
        let owners = owners.map(|part| part["metadata"]["ownerReferences"][0]["uid"].clone());
        assert_eq!(Vec::from_iter(owners), vec![uid; 3]);
    }
}
