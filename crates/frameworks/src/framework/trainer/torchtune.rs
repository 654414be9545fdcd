//! Completes the command `tune run`, which is all that Kubeflow's SDK sends for a fine-tuning job.

use serde_json::{Value, json};
use slipway_resources::json::items;

use crate::read::JobReader;

/// Settings that say where the initializers put things, and so come only from the runtime.
const PATHS: [&str; 4] =
    ["output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir"];

/// Each model, with the variants of it that torchtune has no config for.
const MODELS: [(&str, &[&str]); 4] = [
    ("llama3_2/1B", &["full_multinode", "qlora"]),
    ("llama3_2/3B", &["full_multinode", "qlora"]),
    ("llama3_3/70B", &[]),
    ("qwen2_5/1.5B", &["full_multinode", "qlora", "qlora_single_device"]),
];

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub nodes: u32,
    pub processes: u32,
    pub gpus: u32,
}

#[derive(Debug)]
pub(super) struct Command {
    is_distributed: bool,
    /// The recipe, its config and the runtime's paths.
    rest: Vec<String>,
}

impl Command {
    pub fn words(&self, rendezvous: &str) -> Vec<String> {
        let endpoint = self.is_distributed.then(|| format!("--rdzv_endpoint={rendezvous}"));
        let start = ["tune", "run"].map(str::to_owned).into_iter();
        start.chain(endpoint).chain(self.rest.iter().cloned()).collect()
    }
}

/// `container` is the runtime's own, before the job's changes.
pub(super) fn read(
    JobReader { spec, problems, .. }: &mut JobReader,
    runtime_name: &str,
    container: &Value,
    size: Size,
) -> Option<Command> {
    let trainer = spec.get("trainer");
    if *trainer.get("command").value != json!(["tune", "run"]) {
        return None;
    }
    let is_path = |word: &str| PATHS.contains(&word.split('=').next().unwrap_or_default());
    for argument in trainer.get("args").items().filter(|it| it.text().is_some_and(is_path)) {
        argument.refuse(problems, "is set by the runtime");
    }
    let model = model_of(runtime_name);
    let Some((_, lacking)) = MODELS.iter().find(|(known, _)| *known == model) else {
        let message = "for `tune run`, must name a model that torchtune has configs for, as in \
                       torchtune-llama3.2-1b, -llama3.2-3b, -llama3.3-70b or -qwen2.5-1.5b";
        spec.get("runtimeRef").get("name").refuse(problems, message);
        return None;
    };
    let args = || items(trainer.get("args").value).iter().filter_map(Value::as_str);
    let is_on =
        |setting: &str| args().any(|it| it.eq_ignore_ascii_case(&format!("{setting}=true")));
    let method = if is_on("model.quantize_base") && !is_on("model.use_dora") {
        "qlora"
    } else if args().any(|it| it.starts_with("model.lora_attn_modules")) {
        "lora"
    } else {
        "full"
    };
    let is_single = size.nodes == 1 && (size.processes == 1 || size.gpus == 1);
    let variant = match size.nodes {
        _ if is_single => format!("{method}_single_device"),
        1 => method.to_owned(),
        _ => format!("{method}_multinode"),
    };
    if lacking.contains(&&*variant) || (size.nodes > 1 && method != "full") {
        let message =
            format!("torchtune has no config {model}_{variant}: use one node, or one GPU");
        trainer.refuse(problems, message);
    }
    let family = if method == "full" { "full" } else { "lora" };
    let scale = if is_single { "single_device" } else { "distributed" };
    let mut rest = vec![
        format!("{family}_finetune_{scale}"),
        "--config".to_owned(),
        format!("{model}_{variant}"),
    ];
    let own = items(&container["command"]).iter().filter_map(Value::as_str);
    rest.extend(own.filter(|word| is_path(word)).map(str::to_owned));
    Some(Command { is_distributed: !is_single, rest })
}

/// `llama3_2/1B` for `torchtune-llama3.2-1b`.
pub(super) fn model_of(runtime_name: &str) -> String {
    match Vec::from_iter(runtime_name.split('-'))[..] {
        [_, family, size] => format!("{}/{}", family.replace('.', "_"), size.to_uppercase()),
        _ => String::new(),
    }
}
