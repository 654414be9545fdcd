//! The chart's NATS, with its accounts, and both stores over TLS.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use anyhow::ensure;
use async_nats::jetstream::{self, consumer::pull};
use async_nats::{Client, ConnectOptions, Event};
use futures::StreamExt;
use slipway_messages::event::STREAM;
use slipway_runtime::bus::{INTERNAL_STREAM, PARKED_STREAM};
use slipway_tests::{Nats, Private, Shape, eventually, run, soon};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::history::{LIFE, assert_published, run_job};
use crate::tools::{CHART, repository, serve_with, tool, write_certificates};

/// Runs the chart's configuration, with TLS added, and returns its address.
async fn start_nats(cluster: &Private, directory: &Path) -> String {
    let [port, monitor] = [(); 2].map(|()| cluster.sandbox.port().unwrap());
    let config = std::fs::read_to_string(repository(CHART).join("files/nats.conf")).unwrap();
    let config = config.replace("/data", &format!("{:?}", directory.join("data")));
    std::fs::write(directory.join("nats.conf"), config).unwrap();
    let flags = format!(
        "-c nats.conf -a 127.0.0.1 -p {port} -m {monitor} --tls --tlscert tls.crt --tlskey tls.key"
    );
    let mut nats = tool("nats-server", &Vec::from_iter(flags.split(' '))).await;
    for (user, password) in [("INTERNAL", "1e1"), ("PUBLIC", "2k"), ("CONSUMER", "3")] {
        nats.env(format!("{user}_PASSWORD"), format!("{password:?}"));
    }
    cluster.sandbox.spawn("slipway-nats", nats.current_dir(directory)).unwrap();
    format!("127.0.0.1:{port}")
}

async fn give_postgres_tls(cluster: &Private, directory: &Path) {
    let data = cluster.access.dir.join("postgres/data");
    for (from, to) in [("tls.crt", "server.crt"), ("tls.key", "server.key")] {
        std::fs::copy(directory.join(from), data.join(to)).unwrap();
        chown(data.join(to), Some(data.metadata().unwrap().uid()), None).unwrap();
        std::fs::set_permissions(data.join(to), PermissionsExt::from_mode(0o600)).unwrap();
    }
    std::fs::write(data.join("pg_hba.conf"), "hostssl all all all password\n").unwrap();
    let steps = ["-c", "ALTER SYSTEM SET ssl = on", "-c", "SELECT pg_reload_conf()"];
    let mut psql = tool("psql", &steps).await;
    psql.arg(&cluster.access.database_url);
    run(psql, "").await.success();
}

/// A client, and the errors that the server sends it.
async fn connect(
    address: &str,
    authority: &Path,
    login: [&str; 2],
) -> (Client, UnboundedReceiver<String>) {
    let (errors, received) = unbounded_channel();
    let options = ConnectOptions::with_user_and_password(login[0].into(), login[1].into())
        .add_root_certificates(authority.to_owned())
        .event_callback(move |event| {
            if let Event::ServerError(error) = event {
                let _ = errors.send(error.to_string());
            }
            std::future::ready(())
        });
    (options.connect(address).await.unwrap(), received)
}

#[tokio::test]
async fn the_sandbox_the_chart_and_the_compose_file_have_one_release_of_nats() {
    let version = Nats::CURRENT.version;
    let fetched = run(tool("nats-server", &["--version"]).await, "").await.success();
    assert_eq!(fetched.trim(), format!("nats-server: v{version}"));
    for file in [repository(CHART).join("values.yaml"), repository("docker-compose.yml")] {
        let text = std::fs::read_to_string(file).unwrap();
        let tags = text.lines().filter_map(|line| line.trim().strip_prefix("image: nats:"));
        assert_eq!(Vec::from_iter(tags), [format!("{version}-alpine")]);
    }
}

#[tokio::test]
async fn over_tls_a_consumer_reads_public_events_and_reaches_nothing_internal() {
    let (cluster, directory) = (Private::start(Shape::ApiOnly).await, tempfile::tempdir().unwrap());
    write_certificates(directory.path());
    let (address, authority) =
        (start_nats(&cluster, directory.path()).await, directory.path().join("ca.crt"));
    give_postgres_tls(&cluster, directory.path()).await;
    let variables = [
        ("SLIPWAY_NATS_URL", &*format!("nats://slipway:1e1@{address}")),
        ("SLIPWAY_NATS_PUBLIC_URL", &format!("nats://publisher:2k@{address}")),
        ("SLIPWAY_NATS_CA", authority.to_str().unwrap()),
        ("PGSSLMODE", "verify-full"),
        ("PGSSLROOTCERT", authority.to_str().unwrap()),
    ];
    serve_with(&cluster, "all", &variables).await;
    let (consumer, mut errors) = connect(&address, &authority, ["consumer", "3"]).await;
    let mut heard = consumer.subscribe("slipway.>").await.unwrap();
    consumer.flush().await.unwrap();

    let job = run_job(&cluster, "a").await;
    assert_published(&consumer, &job.uid, &LIFE).await;
    // Every report of the job was sent before its last event.
    while let Some(message) =
        soon("the last event", heard.next()).await.filter(|it| !it.subject.ends_with(".succeeded"))
    {
        assert!(!message.subject.starts_with("slipway.internal."), "{}", message.subject);
    }

    let (service, _) = connect(&address, &authority, ["slipway", "1e1"]).await;
    let internal = jetstream::new(service).get_stream(INTERNAL_STREAM).await.unwrap();
    assert!(internal.cached_info().state.messages > 0);
    let jetstream = jetstream::new(consumer.clone());
    assert_eq!(jetstream.stream_names().map(Result::unwrap).collect::<Vec<_>>().await, [STREAM]);
    for stream in [INTERNAL_STREAM, PARKED_STREAM] {
        assert!(jetstream.get_stream(stream).await.is_err());
        assert!(
            jetstream.create_consumer_on_stream(pull::Config::default(), stream).await.is_err()
        );
        let read =
            consumer.request(format!("$JS.API.STREAM.MSG.GET.{stream}"), r#"{"seq":1}"#.into());
        assert!(String::from_utf8_lossy(&read.await.unwrap().payload).contains("stream not found"));
    }
    for subject in [
        "slipway.internal.report.a",
        "slipway.internal.decision.a",
        "slipway.events.v1.a.jaxjob.a.failed",
        "$JS.API.STREAM.CREATE.COPY",
        "$JS.API.STREAM.PURGE.SLIPWAY_EVENTS",
        "$JS.API.STREAM.DELETE.SLIPWAY_INTERNAL",
    ] {
        consumer.publish(subject, "{}".into()).await.unwrap();
        let error = eventually("a refusal", async || Ok(errors.recv().await.unwrap())).await;
        assert!(error.to_lowercase().contains("permissions violation"), "{subject}: {error}");
    }

    eventually("the doctor to name both stores' refusals", async || {
        let wrong = format!("--nats-url=nats://slipway:wrong@{address}");
        let plain = format!("--database-url={}?sslmode=disable", cluster.access.database_url);
        let told = cluster.slipway(&["doctor", &wrong, &plain, "--nats-ca", variables[2].1]).await;
        let failed = |check| told.stdout.contains(&format!("FAIL  {check}"));
        ensure!(told.code == Some(1) && failed("NATS") && failed("Postgres"), "{told:?}");
        ensure!(!told.stdout.contains("wrong"), "{told:?}");
        Ok(())
    })
    .await;
}
