//! Third-party tools, run against the API, the events and the signatures.

use std::path::PathBuf;
use std::process::Stdio;

use serde_json::json;
use slipway_messages::internal::{LogTail, Manifest};
use slipway_messages::rest::Log;
use slipway_resources::lifecycle::EventName::{Created, Failed};
use slipway_tests::{JobManifest, WHOLE_TEST, eventually, run, run_within, slipway_binary};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::history::notifications::Endpoints;
use crate::history::{KEY, notify, queries};
use crate::services::rig::{LIFE, Rig};

async fn tool(name: &str) -> PathBuf {
    let packages = &["schemathesis==4.32.5", "standardwebhooks==1.4.2", "jsonschema"];
    slipway_sandbox::python_with(packages).await.unwrap().with_file_name(name)
}

#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_reply_outside_the_schema() {
    let (rig, program) = tokio::join!(Rig::start(), tool("schemathesis"));
    let job = queries::seeded(&rig).await.swap_remove(1).object;
    let manifest = JobManifest::workers(&job.name, 1, "Never", "true").json.to_string();
    rig.publish(&Manifest::new("default", &job.uid, 1, &manifest)).await;
    rig.publish(&LogTail::new("default", &job.uid, true, Log::default())).await;

    let work = tempfile::tempdir().unwrap();
    // First with a job and a namespace that exist, and then with whatever it makes up.
    let known = format!("uid = {:?}\nnamespace = {:?}", job.uid, job.namespace);
    for (parameters, phases) in [(known.as_str(), "fuzzing"), ("", "coverage,fuzzing")] {
        let config = format!("[parameters]\n{parameters}\n");
        std::fs::write(work.path().join("schemathesis.toml"), config).unwrap();
        let arguments = [
            "run",
            &format!("{}/openapi.json", rig.server.url),
            &format!("--header=Authorization: Bearer {}", rig.cluster.access.token),
            &format!("--phases={phases}"),
            "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
            // Its reply never ends.
            "--exclude-path=/api/v1/events",
            "--max-examples=25",
            "--seed=1",
            "--suppress-health-check=all",
            "--request-timeout=40",
            "--no-color",
        ];
        let mut schemathesis = rig.cluster.command(&program, &arguments);
        schemathesis.current_dir(&work).env("no_proxy", "127.0.0.1").env("NO_PROXY", "127.0.0.1");
        println!("{}", run_within(WHOLE_TEST, schemathesis, "").await.success());
    }
}

#[tokio::test]
async fn a_delivery_passes_the_reference_verifier_and_the_published_schema() {
    let (rig, (endpoints, port), python) =
        tokio::join!(Rig::start(), Endpoints::start(), tool("python"));
    notify(&rig.cluster, "n", "n", &format!("http://127.0.0.1:{port}/n"), json!({})).await;
    let _notifier = rig.cluster.serve("notifier", &["--allow-hosts=127.0.0.1"]).await;
    rig.store(&rig.job("a", &[Created, Failed])).await;
    let request = endpoints.requests("n", 1).await.remove(0);

    let root = env!("CARGO_MANIFEST_DIR");
    let files = ["tests/cluster/history/verify.py", "../docs/schemas/event.json"];
    let [script, schema] = files.map(|file| format!("{root}/{file}"));
    let input = json!({"key": KEY, "request": request}).to_string();
    let printed = run(rig.cluster.command(python, &["-I", &script, &schema]), &input).await;
    assert_eq!(printed.success(), "dev.slipway.job.failed\n");
}

#[tokio::test]
async fn the_example_consumer_resumes_where_it_was_stopped() {
    let (rig, work) = (Rig::start().await, tempfile::tempdir().unwrap());
    let cursor = work.path().join("cursor");
    for (name, last_cursor) in [("a", "3"), ("b", "6")] {
        rig.store(&rig.job(name, &LIFE)).await;
        let program = slipway_binary().with_file_name("examples/consumer");
        let mut command = rig.cluster.command(program, &[&rig.cluster.namespace]);
        command.arg(&cursor).env("SLIPWAY_URL", &rig.server.url).stdout(Stdio::piped());
        let mut consumer =
            tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(consumer.stdout.take().unwrap()).lines();
        for step in ["#1 created", "#2 running", "#3 succeeded"] {
            let line = lines.next_line().await.unwrap().unwrap();
            assert!(line.ends_with(&format!("/PyTorchJob/{name} {step}")), "{line}");
        }
        eventually("the cursor to be saved", async || {
            anyhow::ensure!(std::fs::read_to_string(&cursor)? == last_cursor);
            Ok(())
        })
        .await;
    }
}
