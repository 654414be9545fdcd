//! What an operator sets once: logins, a proxy, sources and limits. And a builder that is killed.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::bento::{DOCKERFILE, Root, Sample};
use slipway_tests::{Cluster, Private, Shape, Signal, eventually, run, slipway_binary};

use super::docker_config;
use super::stand_ins::{self, Door, Proxy};
use crate::builder::image::Image;
use crate::builder::{BuildFixture, assert_has, http};

#[tokio::test]
async fn logins_rotate_without_a_restart_and_nothing_is_uploaded_twice() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let (door, config) = (Door::default(), fixture.file_server.path("config.json"));
    let host = door.open(&cluster);
    *door.password.lock() = "first".into();
    std::fs::write(&config, docker_config(&host, "first")).unwrap();
    let helper = fixture.file_server.path("docker-credential-test");
    let answer = json!({"Username": "robot", "Secret": "third"});
    std::fs::write(
        &helper,
        format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{answer}'\n"),
    )
    .unwrap();
    std::fs::set_permissions(&helper, PermissionsExt::from_mode(0o755)).unwrap();
    let mut builder = cluster.access.command(slipway_binary());
    builder.args([
        "serve",
        "builder",
        "--listen=127.0.0.1:0",
        "--allow-networks=10.200.0.2/32",
        "--registry-repository=team/{namespace}",
    ]);
    builder.arg(format!("--registry=http://{host}/v2/")).arg("--registry-config").arg(&config);
    builder.arg(format!("--registry-mirror=docker.io=http://{}", fixture.registry()));
    builder.env("PATH", format!("{}:/usr/bin:/bin", fixture.file_server.path("").display()));
    cluster.sandbox.spawn("slipway-builder", &builder).unwrap();

    fixture
        .put_secret(
            "yatai-regcred",
            json!({".dockerconfigjson": docker_config(&host, "pull-only")}),
        )
        .await;
    let users_own = fixture.get("secret/yatai-regcred").await.unwrap();
    let image = fixture.build(&Sample::new("v1"), "NewEnvironment").await;
    assert!(
        image.starts_with(&format!("{host}/team/{}:yatai.iris.v1@", fixture.namespace)),
        "{image}"
    );
    assert_eq!(
        fixture.get("bento/v1").await.unwrap()["spec"]["imagePullSecrets"],
        json!([{"name": "yatai-regcred"}])
    );

    *door.password.lock() = "second".into();
    let (downloads, uploads) = (fixture.file_server.requests(), *door.uploads.lock());
    fixture.ask_for(&Sample::new("v2"), Value::Null).await;
    fixture.waiting("v2", &[&host, "401", "refuses the credentials"]).await;
    assert_eq!(
        fixture.file_server.requests(),
        downloads,
        "a 401 does not mean that the image is absent"
    );
    std::fs::write(&config, docker_config(&host, "second")).unwrap();
    fixture.built("v2", "FastPath").await;
    assert_eq!(*door.uploads.lock() - uploads, 2, "the code and the configuration");

    *door.password.lock() = "third".into();
    std::fs::write(&config, json!({"credHelpers": {&host: "test"}}).to_string()).unwrap();
    fixture.build(&Sample::new("v3"), "FastPath").await;
    assert_eq!(fixture.get("secret/yatai-regcred").await.unwrap(), users_own);

    fixture.ask_for(&Sample::new("v4"), json!({"image": format!("{host}/team/other:1")})).await;
    fixture.waiting("v4", &["team/other", "401"]).await;

    let own = Door { is_basic: true, ..Door::default() };
    *own.password.lock() = "mine".into();
    let own_host = own.open(&cluster);
    fixture.put_secret("own", json!({".dockerconfigjson": docker_config(&own_host, "mine")})).await;
    let mut fields =
        json!({"image": format!("{own_host}/own:1"), "dockerConfigJsonSecretName": "own"});
    fixture.ask_for(&Sample::new("v5"), fields.clone()).await;
    fixture.waiting("v5", &[&own_host, "error sending request"]).await;
    fields["ociRegistryInsecure"] = true.into();
    fixture.ask_for(&Sample::new("v5"), fields).await;
    let image = fixture.built("v5", "FastPath").await.replace(&own_host, fixture.registry());
    assert_eq!(fixture.output_of(&image).await, "1034 numpy code weights");
}

#[tokio::test]
async fn a_proxy_and_a_private_authority_serve_downloads_bases_and_steps() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    fixture.provide_root(&Root::PYTHON).await;
    let url = format!("https://{}/iris", Proxy::FILES);
    let bento = Sample::new("v1")
        .replacing(DOCKERFILE, "busybox", &format!("{}/library/python:3.11-slim", Proxy::BASES))
        .running(&format!(
            "python -c \"import urllib.request as r; print(r.urlopen('{url}').status)\" >/installed"
        ));
    let proxy = Proxy::start(&cluster, bento.tar()).await;
    std::fs::write(fixture.file_server.path("ca.pem"), &proxy.authority).unwrap();
    let authority = format!("--build-ca-file={}", fixture.file_server.path("ca.pem").display());
    cluster
        .serve(
            "builder",
            &[
                "--build-proxy",
                &proxy.url,
                "--build-no-proxy=127.0.0.1",
                "--allow-networks=10.200.0.0/24",
                &authority,
            ],
        )
        .await;

    fixture.ask("v1", json!({"bentoTag": "iris:v1", "downloadUrl": url})).await;
    let image = fixture.built("v1", "NewEnvironment").await;
    assert_eq!(fixture.output_of(&image).await, "1034 200 code weights");
    let requests = proxy.requests.lock().join("\n");
    assert!(requests.contains(Proxy::BASES) && !requests.contains("127.0.0.1"), "{requests}");
    let config = Image::pull(&image).await.config;
    let variables = config["config"]["Env"].to_string().to_lowercase();
    assert!(
        variables.contains("path=") && !variables.contains("proxy") && !variables.contains("cert")
    );
    assert!(!config.to_string().contains(&proxy.url), "{config}");
}

#[tokio::test]
async fn yatai_and_google_storage_are_sources_within_grants_and_limits() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let (bento, model) = Sample::new("v1").split();
    let yatai =
        stand_ins::yatai(&cluster, bento.tar(), fixture.file_server.put("model", &model.tar()));
    let grant = format!("--build-grant={}=yatai://", fixture.namespace);
    cluster
        .serve(
            "builder",
            &["--yatai-url", &yatai, "--yatai-token=word", &grant, "--max-bento-size=1Mi"],
        )
        .await;
    let defaults = ["create", "configmap", "-n", "default", "yatai-image-builder-config"];
    let labels = "--from-literal=extra_pod_metadata=labels: {from: operator}";
    fixture.kubectl(&[&defaults[..], &[labels]].concat()).await.success();

    fixture.ask("v1", json!({"bentoTag": "iris:v1"})).await;
    let image = fixture.built("v1", "NewEnvironment").await;
    assert_eq!(fixture.output_of(&image).await, "1034 numpy code weights");
    assert_eq!(fixture.build_pods().await[0]["metadata"]["labels"]["from"], "operator");
    let stranger = Cluster::join(cluster.access.clone()).await;
    let stranger = BuildFixture::new(&stranger).await;
    stranger.ask("v1", json!({"bentoTag": "iris:v1"})).await;
    stranger.failed("v1", "DownloadFailed", &["has no token", "--build-grant"]).await;

    let endpoint =
        stand_ins::google_storage(&cluster, "/bentos/a/iris.tar", Sample::new("v2").tar());
    let mut generate = Command::new("openssl");
    generate.args(["genpkey", "-algorithm", "RSA"]);
    let key = json!({"private_key": run(generate, "").await.success(), "private_key_id": "1", "client_email": "a@b.test"});
    fixture.put_secret(
        "google",
        json!({"STORAGE_EMULATOR_HOST": endpoint, "GOOGLE_SERVICE_ACCOUNT_KEY": key.to_string()}),
    )
    .await;
    let secrets = json!([{"secretRef": {"name": "google"}}]);
    fixture.ask("v2", json!({"bentoTag": "iris:v2", "downloadUrl": "gs://bentos/a/iris.tar", "downloaderContainerEnvFrom": secrets})).await;
    fixture.built("v2", "FastPath").await;

    fixture.ask_for(&Sample::new("v3").with("src/large", &"x".repeat(1 << 20)), Value::Null).await;
    fixture.failed("v3", "DownloadFailed", &["limit of 1048576 bytes", "--max-bento-size"]).await;
}

/// The manifest, configuration and layers of every tag in the repository that holds `image`.
async fn whole_repository(image: &str) -> String {
    let (host, rest) = image.split_once('/').unwrap();
    let repository = rest.split_once(':').unwrap().0;
    let get = async |path: &str| {
        let request = http().get(format!("http://{host}/v2/{repository}/{path}"));
        let request = request.header("accept", "application/vnd.oci.image.manifest.v1+json");
        request.send().await.unwrap().error_for_status().unwrap()
    };
    let mut all = get("tags/list").await.text().await.unwrap();
    for tag in serde_json::from_str::<Value>(&all).unwrap()["tags"].as_array().unwrap() {
        let manifest = get(&format!("manifests/{}", tag.as_str().unwrap())).await;
        let digest = manifest.headers()["docker-content-digest"].to_str().unwrap().to_owned();
        let image = Image::pull(&format!("{host}/{repository}:any@{digest}")).await;
        all += &format!("{}{}", manifest.text().await.unwrap(), image.config);
        for layer in &image.layers {
            all += &String::from_utf8_lossy(&image.tar(layer).await);
        }
    }
    all
}

#[tokio::test]
async fn the_operators_secret_arguments_reach_the_steps_and_nothing_else() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    cluster.serve("builder", &[]).await;
    let create = ["create", "secret", "generic", "-n", "default", "yatai-image-builder-build-args"];
    let values = ["--from-literal=TOKEN=open sesame&/.*", "--from-literal=DEBUG=1"];
    fixture.kubectl(&[&create[..], &values].concat()).await.success();
    // As BentoML writes an entry of `envs`. The first step's file tells one run of it from another.
    let declared = "ARG DEBUG\nARG TOKEN\nENV TOKEN=$TOKEN\n\
                    RUN cat /proc/sys/kernel/random/uuid >/once\nWORKDIR";
    let bento = |version: &str, step: &str| {
        Sample::new(version).running(step).replacing(DOCKERFILE, "WORKDIR", declared)
    };
    let uses = r#"echo "using $TOKEN" && echo $(cat /once) ${#TOKEN} $DEBUG >/installed"#;

    let image = fixture.build(&bento("v1", uses), "NewEnvironment").await;
    let output = fixture.output_of(&image).await;
    assert!(output.ends_with(" 15 1 code weights"), "{output}");
    let edited = bento("v2", uses).with("env/python/requirements.txt", "pandas");
    let second = fixture.build(&edited, "NewEnvironment").await;
    assert_eq!(fixture.output_of(&second).await, output, "the cached steps are used");
    fixture.annotate("v2", &["slipway.dev/fast-path=false"]).await;
    fixture.built("v2", "FullBuild").await;

    fixture.ask_for(&bento("kept", r#"echo "$TOKEN" >/etc/index"#), Value::Null).await;
    fixture.failed("kept", "BuildFailed", &["A step wrote TOKEN of the Secret"]).await;
    fixture.ask_for(&bento("fails", r#"echo "bad $TOKEN"; exit 3"#), Value::Null).await;
    fixture.failed("fails", "BuildFailed", &["exited with"]).await;

    let mut seen = whole_repository(&image).await;
    seen += &fixture.get("pods,events,bentorequests,bentoes").await.unwrap().to_string();
    for name in ["v1", "v2", "kept", "fails"] {
        seen += &fixture.slipway(&["logs", name]).await.success();
    }
    assert_has(
        &seen,
        &["slipway-step-", "slipway-env-", "TOKEN=(hidden", "using (hidden)", "bad (hidden)"],
    );
    assert_eq!(seen.lines().find(|line| line.contains("sesame")), None);
}

#[tokio::test]
async fn a_killed_builder_takes_over_its_pod_and_pods_are_bounded() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let flags = ["--max-build-pods=1", "--lease-seconds=5"];
    let mut builder = cluster.serve("builder", &flags).await;
    let gate = format!(
        "echo at the gate; until wget -qO- '{}'; do sleep 0.2; done",
        fixture.file_server.url("open")
    );
    fixture.ask_for(&Sample::new("v1").running(&gate), Value::Null).await;
    let at_the_gate = async || {
        eventually("the step to run", async || {
            // The pod first, or the log might be that of one which has gone since.
            let mut pods = fixture.build_pods().await;
            let log = fixture.slipway(&["logs", "v1"]).await.ok()?;
            ensure!(pods.len() == 1 && log.contains("404"), "{} pods: {log}", pods.len());
            Ok(pods[0]["metadata"]["uid"].take())
        })
        .await
    };
    let evicted = at_the_gate().await;
    fixture.kubectl(&["delete", "pods", "--all"]).await.success();
    let unlabelled = at_the_gate().await;
    assert_ne!(unlabelled, evicted, "a lost pod is replaced");
    fixture
        .kubectl(&["label", "pods", "--all", "yatai.ai/is-bento-image-builder-"])
        .await
        .success();
    let pod = at_the_gate().await;
    assert_ne!(pod, unlabelled, "so is one that has lost its label");

    builder.stop(Signal::KILL).await;
    builder = cluster.serve("builder", &flags).await;
    fixture.file_server.put("open", b"");
    fixture.built("v1", "NewEnvironment").await;
    assert_eq!(
        Vec::from_iter(fixture.build_pods().await.iter().map(|it| &it["metadata"]["uid"])),
        [&pod]
    );

    let stuck = json!({"imageBuilderExtraPodSpec": {"nodeSelector": {"pool": "none"}}});
    fixture.ask_for(&Sample::new("stuck").running("true"), stuck).await;
    fixture.waiting("stuck", &["Unschedulable"]).await;
    fixture.ask_for(&Sample::new("v2"), Value::Null).await;
    fixture.waiting("v2", &["--max-build-pods"]).await;
    fixture.build(&Sample::new("v3").running(&gate), "FastPath").await;
    fixture.kubectl(&["delete", "bentorequest", "stuck"]).await.success();

    for step in ["is building", "Pushing"] {
        eventually("the build to reach a step", async || {
            let record = fixture.get("bentorequest/v2").await?["status"]["slipway"].take();
            ensure!(
                record.to_string().contains(step) || record["finishedAt"].is_string(),
                "{record}"
            );
            Ok(())
        })
        .await;
        builder.stop(Signal::KILL).await;
        builder = cluster.serve("builder", &flags).await;
    }
    let record = fixture.ended_build("v2").await["status"]["slipway"].take();
    assert_eq!(record["transitions"].as_array().unwrap().len(), 3, "{record}");
    let image = record["bento"]["image"].as_str().unwrap();
    assert_eq!(fixture.output_of(image).await, "1034 numpy code weights");
}
