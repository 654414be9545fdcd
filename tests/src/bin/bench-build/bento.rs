//! The bento under test, as a directory that can be edited and exported.

use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use slipway_tests::bench::is_quick;
use slipway_tests::bento::{BentoMl, FileServer, Root, Sample, TIMEOUT};
use slipway_tests::{Cluster, run, run_within};

pub struct Bento<'a> {
    file_server: &'a FileServer,
    directory: PathBuf,
    revision: u32,
}

impl<'a> Bento<'a> {
    /// Made by BentoML, with weights that compress as little as real ones. `--quick` does without.
    pub async fn make(
        cluster: &Cluster,
        file_server: &'a FileServer,
        model_bytes: usize,
    ) -> Result<Self> {
        if is_quick() {
            cluster.provide_root(&Root::BUILDAH).await;
            let weights =
                String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(model_bytes));
            file_server
                .put("iris.tar", &Sample::new("v1").with("models/m/1/weights", &weights).tar());
        } else {
            BentoMl::current(cluster)
                .await
                .export(cluster, file_server, model_bytes, &["iris.tar"])
                .await;
        }
        let directory = file_server.path("unpacked");
        tar::Archive::new(fs::File::open(file_server.path("iris.tar"))?).unpack(&directory)?;
        Ok(Self { file_server, directory, revision: 1 })
    }

    pub fn version(&self) -> String {
        format!("v{}", self.revision)
    }

    pub fn change_code(&mut self) -> Result<()> {
        let old = self.version();
        let description = self.directory.join("bento.yaml");
        self.revision += 1;
        let new = self.version();
        let text = fs::read_to_string(&description)?;
        fs::write(
            description,
            text.replace(&format!("\nversion: {old}\n"), &format!("\nversion: {new}\n")),
        )?;
        let mut code =
            fs::File::options().append(true).open(self.directory.join("src/service.py"))?;
        Ok(writeln!(code, "# {new}")?)
    }

    /// Exports the bento as `tar` or `xz`, and returns the spec of a request for it.
    ///
    /// xz has BentoML's level. That takes minutes for the model, so the model is compressed once, as
    /// a stream of its own, and follows the rest.
    pub async fn export(&self, format: &str) -> Result<Value> {
        let script = match format {
            "xz" => {
                "[ -e ../models.xz ] || tar -c ./models | xz -6 -T0 >../models.xz
                 tar -c -b1 --anchored --exclude=./models . | head -c -1024 | xz -6 | cat - ../models.xz >../xz"
            }
            _ => "tar -cf ../tar .",
        };
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", script]).current_dir(&self.directory);
        run_within(TIMEOUT, shell, "").await.ok()?;
        Ok(
            json!({"bentoTag": format!("iris:{}", self.version()), "downloadUrl": self.file_server.url(format)}),
        )
    }

    /// How long `xz -d` alone takes on the last export as xz, on one thread as BentoML's is read.
    pub async fn decoding_time(&self) -> Result<Duration> {
        let mut xz = Command::new("xz");
        xz.args(["--test", "-T1"]).arg(self.file_server.path("xz"));
        let started = Instant::now();
        run(xz, "").await.ok()?;
        Ok(started.elapsed())
    }

    /// An entry of `spec.models`. Its weights are a hole in the file, so making it costs nothing.
    pub fn sparse_model(&self, bytes: usize) -> Result<Value> {
        let description = "name: huge\nversion: v1\n";
        let mut file = fs::File::create(self.file_server.path("huge"))?;
        for (name, size, content) in
            [("model.yaml", description.len(), description), ("weights", bytes, "")]
        {
            let mut header = tar::Header::new_ustar();
            header.set_path(name)?;
            header.set_mode(0o644);
            header.set_size(size as u64);
            header.set_cksum();
            file.write_all(&[header.as_bytes(), content.as_bytes()].concat())?;
            file.seek(SeekFrom::Current((size.next_multiple_of(512) - content.len()) as i64))?;
        }
        file.write_all(&[0; 1024])?;
        Ok(json!({"tag": "huge:v1", "downloadUrl": self.file_server.url("huge")}))
    }
}
