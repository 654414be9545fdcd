//! Converts a compute template to and from its ConfigMap, and to a pod's resources and tolerations.

use serde_json::{Value, json};
use slipway_reconcile::Key;
use slipway_resources::quantity::Quantity;

use super::{TEMPLATE_LABEL, TEMPLATE_NAME, list, non_empty, pruned, text};
use crate::proto::{ComputeTemplate, PodToleration};
use crate::{Result, invalid};

const MEMORY_UNIT: &str = "Gi";

/// The parts of a pod that come from its template.
#[derive(Clone, Default)]
pub struct PodSize {
    pub resources: Value,
    pub tolerations: Value,
}

impl PodSize {
    pub fn of(template: &ComputeTemplate) -> Result<Self> {
        let refuse = |why: &str| invalid(format!("compute template {}: {why}", template.name));
        if template.cpu == 0 || template.memory == 0 {
            return Err(refuse("cpu and memory must be above 0"));
        }
        let unit = non_empty(&template.memory_unit).unwrap_or(MEMORY_UNIT);
        let memory = Quantity::parse(&format!("{}{unit}", template.memory)).ok();
        let memory = memory.filter(|_| unit.chars().all(|c| c.is_ascii_alphabetic()));
        let memory =
            memory.ok_or_else(|| refuse("memoryUnit must be a unit such as Gi, Mi or G"))?;
        let mut amounts =
            json!({"cpu": Quantity::from_units(template.cpu.into()), "memory": memory});
        let gpu = (non_empty(&template.gpu_accelerator).unwrap_or("nvidia.com/gpu"), template.gpu);
        let extended = template.extended_resources.iter().map(|(name, count)| (&**name, *count));
        for (name, count) in extended.chain([gpu]).filter(|(_, count)| *count > 0) {
            amounts[name] = json!(Quantity::from_units(count.into()));
        }
        let toleration = |it: &PodToleration| {
            let is_hard = matches!(&*it.effect, "NoSchedule" | "NoExecute");
            json!({
                "key": non_empty(&it.key),
                "operator": if it.operator == "Exists" { "Exists" } else { "Equal" },
                "value": non_empty(&it.value),
                "effect": if is_hard { &it.effect } else { "PreferNoSchedule" },
            })
        };
        let tolerations = template.tolerations.iter().map(toleration).collect();
        Ok(Self { resources: json!({"requests": amounts, "limits": amounts}), tolerations })
    }
}

pub fn write_template(template: &ComputeTemplate) -> Value {
    let toleration = |it: &PodToleration| {
        pruned(json!({
            "key": non_empty(&it.key),
            "operator": non_empty(&it.operator),
            "value": non_empty(&it.value),
            "effect": non_empty(&it.effect),
        }))
    };
    let tolerations = Value::from_iter(template.tolerations.iter().map(toleration));
    let extended = Some(&template.extended_resources).filter(|all| !all.is_empty());
    pruned(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": template.name,
            "namespace": template.namespace,
            "labels": {TEMPLATE_LABEL.0: TEMPLATE_LABEL.1, TEMPLATE_NAME: template.name},
        },
        "data": {
            "name": template.name,
            "namespace": template.namespace,
            "cpu": template.cpu.to_string(),
            "memory": template.memory.to_string(),
            "memory_unit": non_empty(&template.memory_unit).unwrap_or(MEMORY_UNIT),
            "gpu": template.gpu.to_string(),
            "gpu_accelerator": template.gpu_accelerator,
            "extended_resources": json!(extended).to_string(),
            "tolerations": (!template.tolerations.is_empty()).then(|| tolerations.to_string()),
        },
    }))
}

pub fn read_template(key: &Key, data: &Value) -> ComputeTemplate {
    let count = |field: &str| text(&data[field]).trim().parse().unwrap_or_default();
    let tolerations: Value = serde_json::from_str(&text(&data["tolerations"])).unwrap_or_default();
    let toleration = |it: &Value| PodToleration {
        key: text(&it["key"]),
        operator: text(&it["operator"]),
        value: text(&it["value"]),
        effect: text(&it["effect"]),
    };
    ComputeTemplate {
        name: key.name.clone(),
        namespace: key.namespace.clone(),
        cpu: count("cpu"),
        memory: count("memory"),
        memory_unit: non_empty(&text(&data["memory_unit"])).unwrap_or(MEMORY_UNIT).to_owned(),
        gpu: count("gpu"),
        gpu_accelerator: text(&data["gpu_accelerator"]),
        tolerations: list(&tolerations, toleration),
        extended_resources: serde_json::from_str(&text(&data["extended_resources"]))
            .unwrap_or_default(),
    }
}
