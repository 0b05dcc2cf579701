//! Writes `crds/` and the chart's copy of it from the types (`make generate`), and fails when they have drifted.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Value, json};

const HEADER: &str = "# Generated from src/api by `make generate`. Do not edit.\n";

pub fn definitions() -> Vec<Value> {
    let finish = |definition| {
        let mut definition = serde_json::to_value(definition).unwrap();
        let schema = &mut definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        schema.as_object_mut().unwrap().remove("title");
        // A spec with no required fields gets a default, so that it may be omitted.
        if schema["properties"]["spec"].get("required").is_none() {
            schema["properties"]["spec"]["default"] = json!({});
            schema.as_object_mut().unwrap().remove("required");
        }
        definition
    };
    vpc_api::definitions().into_iter().map(finish).collect()
}

fn files() -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for mut definition in definitions() {
        let name = definition["metadata"]["name"].as_str().unwrap().to_owned();
        let render = |definition: &Value| format!("{HEADER}{}", serde_saphyr::to_string(definition).unwrap());
        files.insert(format!("crds/{name}.yaml"), render(&definition));
        // As templates, the CRDs are upgraded with the chart. The annotation keeps them when it is uninstalled.
        definition["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
        files.insert(format!("charts/vpc-operator/templates/crds/{name}.yaml"), render(&definition));
    }
    files
}

#[test]
fn generated_files_match_the_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = ["crds", "charts/vpc-operator/templates/crds"];
    let files = files();
    if std::env::var_os("REGENERATE").is_some() {
        for folder in folders {
            fs::remove_dir_all(root.join(folder)).ok();
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        files.iter().for_each(|(path, text)| fs::write(root.join(path), text).unwrap());
    }
    for (path, text) in &files {
        assert!(fs::read_to_string(root.join(path)).is_ok_and(|found| found == *text), "{path}: run `make generate`");
    }
    let on_disk: usize = folders.iter().map(|folder| fs::read_dir(root.join(folder)).unwrap().count()).sum();
    assert_eq!(on_disk, files.len(), "a generated folder holds a stray file: run `make generate`");
}

#[test]
fn every_field_has_a_description() {
    fn check(schema: &Value, path: &str) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            assert!(field["description"].is_string(), "{path} has no description");
            check(field.get("items").unwrap_or(field), &path);
        }
    }
    for definition in definitions() {
        let kind = definition["spec"]["names"]["kind"].as_str().unwrap();
        check(&definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"], kind);
    }
}
