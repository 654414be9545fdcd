//! The rules of hosted registries: logins, names, and the sizes of layers and chunks.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use slipway_tests::bento::Sample;
use slipway_tests::{Private, Shape};

use super::aws::{self, Aws};
use super::hosted::{Hosted, MIB, Rules};
use super::stand_ins::{self, Proxy};
use super::{Builder, docker_config};
use crate::builder::image::Image;
use crate::builder::{BuildFixture, assert_has};

/// A bento with further files in its model, of these MiB and like no other bento's.
fn heavy(version: &str, sizes: &[usize]) -> Sample {
    sizes.iter().enumerate().fold(Sample::new(version), |bento, (index, size)| {
        let line = format!("{:31}\n", format!("{version} {index}"));
        bento.with(&format!("models/m/1/shard-{index}"), &line.repeat(size * MIB / 32))
    })
}

/// The builder calls the registry by its public name, and reaches only the stand-in.
fn flags(
    fixture: &BuildFixture<'_>,
    public: &str,
    registry: &Hosted,
    password: &str,
) -> Vec<String> {
    let config = fixture.file_server.path("config.json");
    std::fs::write(&config, docker_config(&registry.address, password)).unwrap();
    vec![
        format!("--registry={public}"),
        format!("--registry-in-cluster=http://{}", registry.address),
        format!("--registry-config={}", config.display()),
    ]
}

#[tokio::test]
async fn ecr_is_reached_by_each_aws_identity_through_expiry_and_a_missing_repository() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let registry = Hosted::start(&cluster, Rules::Ecr);
    let (aws, mut builder) = (Aws::start(&cluster, &registry), Builder::new(&cluster));
    let with_password = flags(&fixture, aws::REGISTRY, &registry, "old");
    let (flags, api) = (&with_password[..2], ("AWS_ENDPOINT_URL_ECR", &*aws.url));
    let last_key = || aws.account.lock().logins.last().cloned().unwrap();

    builder.restart(&with_password, &[api]).await;
    fixture.ask_for(&Sample::new("v1"), Value::Null).await;
    fixture.waiting("v1", &["expired", "lasts 12 hours"]).await;
    let keys = |secret| [api, ("AWS_ACCESS_KEY_ID", "KEYS"), ("AWS_SECRET_ACCESS_KEY", secret)];
    builder.restart(flags, &keys("wrong")).await;
    fixture.waiting("v1", &["ecr:GetAuthorizationToken", "InvalidSignatureException"]).await;
    builder.restart(flags, &keys(aws::SECRET)).await;
    let absent = ["the repository does not exist", "ecr:CreateRepository", "AccessDenied"];
    fixture.waiting("v1", &absent).await;
    aws.account.lock().may_create = true;
    let image = fixture.built("v1", "NewEnvironment").await;
    assert!(image.starts_with(&format!("{}/yatai-bentos/{}:", aws::REGISTRY, fixture.namespace)));
    assert_eq!(last_key(), "KEYS");

    let other = format!("{}/yatai-bentos/other:1", aws::REGISTRY);
    fixture.ask_for(&Sample::new("other"), json!({"image": other})).await;
    fixture.waiting("other", &["no AWS identity that may be used"]).await;
    fixture.kubectl(&["delete", "bentorequest", "other"]).await.success();

    let token = fixture.file_server.path("token").display().to_string();
    std::fs::write(&token, "hush-token").unwrap();
    let agent = format!("{}/agent", aws.url);
    let agent = ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*agent);
    builder.restart(flags, &[api, agent, ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token)]).await;
    registry.state().received = 0;
    registry.state().cut_at = Some(33 * MIB);
    let image = fixture.build(&heavy("v2", &[40]), "FastPath").await;
    assert_eq!(fixture.output_of(&registry.stored(&image)).await, "1034 numpy code weights");
    assert_eq!(last_key(), "POD");
    assert_eq!(fixture.get("bentorequest/v2").await.unwrap()["status"]["slipway"]["retries"], 0);
    let sent = registry.state().received / MIB;
    assert!(registry.state().cut_at.is_none());
    assert!((40..=43).contains(&sent), "only the part that was cut goes again: {sent}");
    assert_eq!(registry.state().refused_chunks, 0);

    let sts = Proxy::start(&cluster, Aws::assumed_role().into()).await;
    std::fs::write(fixture.file_server.path("ca.pem"), &sts.authority).unwrap();
    let through_proxy = [
        format!("--build-proxy={}", sts.url),
        "--build-no-proxy=10.200.0.2".to_owned(),
        format!("--build-ca-file={}", fixture.file_server.path("ca.pem").display()),
    ];
    let endpoint = format!("https://{}", Proxy::FILES);
    let web_identity = [
        api,
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &token),
        ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/builder"),
        ("AWS_ENDPOINT_URL_STS", &endpoint),
    ];
    builder.restart(&[flags, &through_proxy[..2]].concat(), &web_identity).await;
    fixture.ask_for(&Sample::new("v3"), Value::Null).await;
    fixture.waiting("v3", &["the builder's AWS identity", "certificate"]).await;
    (aws.account.lock().password_seconds, registry.state().expired_logins) = (1, 0);
    builder.restart(&[flags, &through_proxy].concat(), &web_identity).await;
    fixture.built("v3", "NewEnvironment").await;
    let renewed = aws.account.lock().logins.iter().filter(|key| *key == "WEB").count();
    assert!(renewed > 1 && registry.state().expired_logins == 0, "renewed before any refusal");
}

#[tokio::test]
async fn docker_hub_takes_the_default_name_and_each_refusal_has_its_own_cause() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let (registry, mut builder) =
        (Hosted::start(&cluster, Rules::DockerHub), Builder::new(&cluster));
    fixture.ask_for(&Sample::new("v1"), Value::Null).await;

    let mut nested = flags(&fixture, "docker.io", &registry, "word");
    nested.push("--registry-repository=robot/bentos/{namespace}".into());
    builder.restart(&nested, &[]).await;
    fixture.waiting("v1", &["Docker Hub takes only ACCOUNT/NAME", "robot/bentos/"]).await;
    builder.restart(&flags(&fixture, "docker.io/stranger", &registry, "wrong"), &[]).await;
    fixture.waiting("v1", &["incorrect password", "refuses the credentials"]).await;
    let by_login = flags(&fixture, "docker.io", &registry, "word");
    fixture
        .waiting("v1", &["stranger/yatai-bentos-", "the login was accepted, but may not push"])
        .await;

    std::fs::write(fixture.file_server.path("config.json"), docker_config("docker.io", "word"))
        .unwrap();
    builder.restart(&by_login, &[]).await;
    let image = fixture.built("v1", "NewEnvironment").await;
    let own = format!("docker.io/robot/yatai-bentos-{}", fixture.namespace);
    assert!(image.starts_with(&format!("{own}:yatai.iris.v1@")), "{image}");
    fixture.ask_for(&Sample::new("v2"), json!({"image": format!("{own}-b:1")})).await;
    fixture.waiting("v2", &["there are no credentials for it"]).await;
}

#[tokio::test]
async fn a_large_model_is_split_and_its_uploads_fit_the_registry_and_survive_a_cut() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let (registry, mut builder) = (Hosted::start(&cluster, Rules::Ghcr), Builder::new(&cluster));
    let flags = |public, more: &[&str]| {
        let more = more.iter().chain(&["--max-layer-size=12Mi"]).map(|flag| flag.to_string());
        Vec::from_iter(flags(&fixture, public, &registry, "word").into_iter().chain(more))
    };
    let push = async |bento: &Sample, cut_at: Option<usize>| {
        registry.state().received = 0;
        registry.state().cut_at = cut_at;
        let image = fixture.build(bento, "FastPath").await;
        let name = bento.tag.split_once(':').unwrap().1;
        let record = fixture.ended_build(name).await["status"]["slipway"].take();
        assert!(record["retries"] == 0 && registry.state().cut_at.is_none(), "{record}");
        (registry.stored(&image), record["message"].to_string(), registry.state().received / MIB)
    };
    builder.restart(&flags("ghcr.io/acme", &[]), &[]).await;
    fixture.build(&Sample::new("v1"), "NewEnvironment").await;

    let sizes = [5, 5, 5, 13];
    let (image, message, sent) = push(&heavy("v2", &sizes), Some(20 * MIB)).await;
    assert_eq!((sent, registry.state().refused_chunks), (28, 0), "no byte is sent twice");
    assert_has(&message, &["models/m/1/shard-3 has a layer of 13.0 MiB", "cannot be split"]);
    assert_eq!(fixture.output_of(&image).await, "1034 numpy code weights");
    let mut same_model = heavy("v2", &sizes).replacing("bento.yaml", "v2", "v3");
    same_model.tag = "iris:v3".into();
    assert_eq!(push(&same_model, None).await.2, 0);

    fixture.ask_for(&heavy("huge", &[15]), Value::Null).await;
    let words = ["a layer is too large", "The file models/m/1/shard-0", "--max-layer-size"];
    fixture.failed("huge", "PushFailed", &words).await;

    // Host names that the builder does not know.
    builder.restart(&flags("r.test/acme", &["--upload-chunk-size=8Mi"]), &[]).await;
    registry.state().refused_chunks = 0;
    push(&heavy("v4", &[10]), None).await;
    assert_eq!(registry.state().refused_chunks, 1, "smaller chunks follow");
    registry.state().rules = Rules::ArtifactRegistry;
    push(&heavy("v5", &[10]), None).await;
    assert_eq!(registry.state().refused_chunks, 2, "the whole layer follows");
}

#[tokio::test]
async fn dockers_own_registry_takes_chunks_and_a_cut_and_split_layers_equal_a_full_build() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let (relay, cuts) = stand_ins::relay(&cluster, 5 * MIB / 2);
    let through_relay = format!("--registry-in-cluster=http://{relay}");
    let sizes = ["--max-layer-size=8Mi", "--upload-chunk-size=1Mi"];
    cluster.serve("builder", &[&through_relay, sizes[0], sizes[1]]).await;

    let noisy = |bento: Sample| bento.running("head -c 3000000 /dev/urandom >/noise");
    let bare = Image::pull(&fixture.build(&noisy(Sample::new("v1")), "NewEnvironment").await).await;
    cuts.store(true, Ordering::SeqCst);
    let fast = fixture.build(&noisy(heavy("v2", &[3, 3, 3, 5])), "FastPath").await;
    let retries = fixture.ended_build("v2").await["status"]["slipway"]["retries"].take();
    assert!(!cuts.load(Ordering::SeqCst) && retries == 0, "{retries}");
    let fast = Image::pull(&fast).await;
    assert_eq!(fast.layers.len(), bare.layers.len() + 2);
    fixture.annotate("v2", &["slipway.dev/fast-path=false"]).await;
    fast.assert_same_as(&Image::pull(&fixture.built("v2", "FullBuild").await).await).await;
}
