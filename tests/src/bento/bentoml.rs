//! Bentos made by the real `bentoml build`, with a trained scikit-learn model.

use std::path::PathBuf;

use slipway_sandbox::{Environment, Root};

use super::FileServer;
use crate::{Cluster, WHOLE_TEST, run_within};

/// The last release with runners, and libraries from the same time.
const OLD_BASE: Root = Root {
    name: "bentoml-1.1",
    image: "library/bentoml:1.1.11",
    installed: &[
        "bentoml==1.1.11",
        "scikit-learn==1.5.2",
        "numpy<2",
        "starlette<0.38",
        "click<8.2",
        "setuptools<80",
    ],
    wheels: &[],
    ..Root::PYTHON
};

pub struct BentoMl {
    python: PathBuf,
    service: &'static str,
    bentofile: &'static str,
}

impl BentoMl {
    /// BentoML 1.4. It also gives the sandbox the images that a build needs.
    pub async fn current(cluster: &Cluster) -> Self {
        cluster.provide("bentoml").await;
        let environment = Environment::named("bentoml").expect("it is known");
        Self {
            python: environment.install().await.expect("it installs").join("bin/python"),
            service: include_str!("../../fixtures/bento/current_service.py"),
            bentofile: "service: service:Iris\n",
        }
    }

    /// BentoML 1.1.
    pub async fn with_runners(cluster: &Cluster) -> Self {
        cluster.provide_root(&Root::BUILDAH).await;
        cluster.provide_root(&OLD_BASE).await;
        Self {
            python: OLD_BASE.unpacked().await.expect("it is made").join("usr/local/bin/python"),
            service: include_str!("../../fixtures/bento/runner_service.py"),
            bentofile: "service: service:service\ndocker: {base_image: 'bentoml:1.1.11'}\n\
                        python: {lock_packages: false}\n",
        }
    }

    /// Exports `iris:v1` to the file server under each name, whose extension decides the format.
    pub async fn export(
        &self,
        cluster: &Cluster,
        file_server: &FileServer,
        model_bytes: usize,
        names: &[&str],
    ) {
        let project = file_server.path("project");
        std::fs::create_dir(&project)
            .and_then(|()| std::fs::write(project.join("service.py"), self.service))
            .and_then(|()| std::fs::write(project.join("bentofile.yaml"), self.bentofile))
            .expect("the project can be written");
        // Run in the sandbox's network, so that nothing that it fetches or reports leaves the
        // machine.
        let mut command = cluster.access.command_inside(&self.python);
        command.args(["-", &model_bytes.to_string()]).args(names).current_dir(file_server.path(""));
        command.env("BENTOML_HOME", file_server.path("home")).env("BENTOML_DO_NOT_TRACK", "True");
        run_within(WHOLE_TEST, command, include_str!("../../fixtures/bento/author.py"))
            .await
            .success();
    }
}
