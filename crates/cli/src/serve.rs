//! `slipway serve`: runs one service, or all of them in one process.

use slipway_resources::failure::FailureRules;
use slipway_runtime::Process;
use slipway_runtime::guard::Guard;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    services: Services,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "a process makes one")]
enum Services {
    /// Every service, in one process
    All(Serve<All>),
    /// Grant quota to queued jobs, and serve the validating webhook
    Admission(Serve<Admission>),
    /// Run training jobs
    Training(Serve<slipway_training::Settings>),
    /// Build the images of bentos
    Builder(Serve<Builder>),
    /// Run Ray services and clusters
    Ray(Serve<Ray>),
    /// Write history and publish events
    Status(Serve<Status>),
    /// Post events to the endpoints that Notifications name
    Notifier(Serve<Notifier>),
    /// Serve history and the live stream of events over HTTP
    Server(Serve<ServerAlone>),
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match args.services {
        Services::All(all) => all.run("slipway").await,
        Services::Admission(admission) => admission.run("slipway-admission").await,
        Services::Training(training) => training.run("slipway-training").await,
        Services::Builder(builder) => builder.run("slipway-builder").await,
        Services::Ray(ray) => ray.run("slipway-ray").await,
        Services::Status(status) => status.run("slipway-status").await,
        Services::Notifier(notifier) => notifier.run("slipway-notifier").await,
        Services::Server(server) => server.run("slipway-server").await,
    }
}

/// The settings of one or more services, which know how to start them.
trait Start: clap::Args {
    async fn start(self, process: &mut Process);
}

#[derive(clap::Args)]
struct Serve<S: Start> {
    #[command(flatten)]
    services: S,
    #[command(flatten)]
    runtime: slipway_runtime::Settings,
}

impl<S: Start> Serve<S> {
    async fn run(self, name: &str) -> anyhow::Result<()> {
        let mut process = Process::start(name, self.runtime).await?;
        self.services.start(&mut process).await;
        process.run().await
    }
}

#[derive(clap::Args)]
struct All {
    // The status service shares the server's database settings.
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    status: slipway_status::Settings,
    // The notifier shares the builder's guard.
    #[command(flatten)]
    notifier: slipway_notifier::Settings,
    #[command(flatten)]
    training: slipway_training::Settings,
    // The admission service shares those too, and the options of training.
    #[command(flatten)]
    admission: slipway_admission::Settings,
    #[command(flatten)]
    builder: Builder,
    // The Ray service shares training's cluster domain.
    #[command(flatten)]
    ray: slipway_ray::Settings,
}

impl Start for All {
    async fn start(self, process: &mut Process) {
        let database = self.server.database.clone();
        Status { database, settings: self.status }.start(process).await;
        let options = self.training.rules.options.clone();
        let cluster_domain = options.cluster_domain.clone();
        Ray { settings: self.ray, cluster_domain }.start(process).await;
        let database = self.server.database.clone();
        let build_namespace = self.builder.settings.build_namespace.clone();
        let failure_rules = self.training.rules.failure_rules.clone();
        Admission { database, settings: self.admission, options, build_namespace, failure_rules }
            .start(process)
            .await;
        let database = self.server.database.clone();
        let guard = self.builder.guard.clone();
        Notifier { database, settings: self.notifier, guard }.start(process).await;
        let build_namespace = self.builder.settings.build_namespace.clone();
        ServerAlone { server: self.server, build_namespace }.start(process).await;
        self.training.start(process).await;
        self.builder.start(process).await;
    }
}

#[derive(clap::Args)]
struct Admission {
    #[command(flatten)]
    database: slipway_store::Settings,
    #[command(flatten)]
    settings: slipway_admission::Settings,
    #[command(flatten)]
    options: slipway_frameworks::Options,
    /// The builder's --build-namespace. Only pods there count against the request that they name
    #[arg(long, env = "SLIPWAY_BUILD_NAMESPACE", value_name = "NAME", help_heading = "Admission")]
    build_namespace: Option<String>,
    /// Training's --failure-rules, for the node conditions that confirm a hardware fault
    #[arg(long, env = "SLIPWAY_FAILURE_RULES", value_name = "YAML", hide_env_values = true)]
    #[arg(default_value = "[]", allow_hyphen_values = true, help_heading = "Admission")]
    failure_rules: FailureRules,
}

impl Start for Admission {
    async fn start(mut self, process: &mut Process) {
        self.settings.build_namespace = self.build_namespace.filter(|name| !name.is_empty());
        self.settings.hardware.failure_rules = self.failure_rules;
        let run =
            |context| slipway_admission::run(context, self.database, self.settings, self.options);
        process.spawn("admission", run).await;
    }
}

impl Start for slipway_training::Settings {
    async fn start(self, process: &mut Process) {
        process.spawn("training", |context| slipway_training::run(context, self)).await;
    }
}

#[derive(clap::Args)]
struct Builder {
    #[command(flatten)]
    guard: Guard,
    #[command(flatten)]
    settings: slipway_builder::Settings,
}

impl Start for Builder {
    async fn start(self, process: &mut Process) {
        let run = |context| slipway_builder::run(context, self.settings, self.guard);
        process.spawn("builder", run).await;
    }
}

#[derive(clap::Args)]
struct Ray {
    /// Ends the host name by which workers find their head [default: cluster.local]
    #[arg(long, env = "SLIPWAY_CLUSTER_DOMAIN")]
    cluster_domain: Option<String>,
    #[command(flatten)]
    settings: slipway_ray::Settings,
}

impl Start for Ray {
    async fn start(self, process: &mut Process) {
        let run = |context| slipway_ray::run(context, self.settings, self.cluster_domain);
        process.spawn("ray", run).await;
    }
}

#[derive(clap::Args)]
struct Status {
    #[command(flatten)]
    database: slipway_store::Settings,
    #[command(flatten)]
    settings: slipway_status::Settings,
}

impl Start for Status {
    async fn start(self, process: &mut Process) {
        let run = |context| slipway_status::run(context, self.database, self.settings);
        process.spawn("status", run).await;
    }
}

#[derive(clap::Args)]
struct Notifier {
    #[command(flatten)]
    database: slipway_store::Settings,
    #[command(flatten)]
    settings: slipway_notifier::Settings,
    #[command(flatten)]
    guard: Guard,
}

impl Start for Notifier {
    async fn start(self, process: &mut Process) {
        let run =
            |context| slipway_notifier::run(context, self.database, self.settings, self.guard);
        process.spawn("notifier", run).await;
    }
}

#[derive(clap::Args)]
struct Server {
    #[command(flatten)]
    database: slipway_store::Settings,
    #[command(flatten)]
    settings: slipway_server::Settings,
}

/// With the setting that `serve all` takes from the builder.
#[derive(clap::Args)]
struct ServerAlone {
    #[command(flatten)]
    server: Server,
    /// The builder's --build-namespace. The server reads builds' pods there with its own account
    #[arg(long, env = "SLIPWAY_BUILD_NAMESPACE", value_name = "NAME")]
    build_namespace: Option<String>,
}

impl Start for ServerAlone {
    async fn start(self, process: &mut Process) {
        let Server { database, mut settings } = self.server;
        settings.build_namespace = self.build_namespace.filter(|name| !name.is_empty());
        let run = |context| slipway_server::run(context, database, settings);
        process.spawn("server", run).await;
    }
}
