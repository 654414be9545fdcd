//! The bento under test, as a directory that can be edited and exported.

use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use slipway_tests::bench::is_quick;
use slipway_tests::bento::{BentoMl, FileServer, Root, Sample};
use slipway_tests::{Cluster, run};

pub struct Bento<'a> {
    file_server: &'a FileServer,
    pub directory: PathBuf,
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

    /// Exports the bento, and returns the spec of a request for it. The fastest compression levels
    /// save the benchmark minutes.
    pub async fn export(&self, format: &str) -> Result<Value> {
        let mut tar = Command::new("tar");
        tar.arg("-cf").arg(self.file_server.path(format)).arg("-C").arg(&self.directory);
        match format {
            "gzip" => tar.args(["-I", "gzip -1"]),
            "xz" => tar.args(["-I", "xz -0 -T0"]),
            _ => &mut tar,
        };
        tar.arg(".");
        run(tar, "").await.ok()?;
        Ok(
            json!({"bentoTag": format!("iris:{}", self.version()), "downloadUrl": self.file_server.url(format)}),
        )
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
