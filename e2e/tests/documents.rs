//! Tests the manifests and links in the documentation.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::harness::{
    api::{Kind, text},
    cluster::Cluster,
    process::try_run,
    sandbox::{self, repository},
};

/// Kinds and groups that other programs read, or whose CRDs come with other projects.
const FOREIGN_KINDS: [&str; 2] = ["Config", "Kustomization"];
const FOREIGN_GROUPS: [&str; 5] = ["argoproj.io", "fluxcd.io", "velero.io", "kind.x-k8s.io", "monitoring.coreos.com"];

pub fn the_api_server_takes_every_manifest_in_the_manual_and_the_examples() {
    let cluster = Cluster::start();
    cluster.kubectl(&["create", "--validate=false", "-f", "crds/"]);
    cluster.wait_for_crds();
    let paths = pages().into_iter().chain(files_in("examples"));
    let (mut arguments, mut origins) = (Vec::new(), Vec::new());
    for path in paths.filter(|path| path.is_file()) {
        for (number, manifest) in (1..).zip(manifests_in(&path)) {
            let origin = format!("{}-{number}.yaml", path.file_name().unwrap().display());
            let object: Value = serde_saphyr::from_str(&manifest).unwrap_or_else(|error| panic!("{origin}: {error}"));
            let (kind, version) = (text(&object["kind"]), text(&object["apiVersion"]));
            if !FOREIGN_KINDS.contains(&kind.as_str()) && !FOREIGN_GROUPS.iter().any(|group| version.contains(group)) {
                provide_for(&cluster, &object);
                arguments.push(format!("--filename={}", sandbox::write(&origin, manifest)));
                origins.push(origin);
            }
        }
    }
    for expected in ["README.md-1.yaml", "pods.yaml-2.yaml", "services.md-1.yaml"] {
        assert!(origins.iter().any(|origin| origin == expected), "no {expected} among {origins:?}");
    }
    let apply = |arguments: &[String]| {
        try_run(cluster.kubectl_command(&["apply", "--dry-run=server", "--validate=strict"]).args(arguments))
    };
    assert_eq!(apply(&arguments).unwrap_or_else(|errors| panic!("{errors}")).lines().count(), origins.len());

    let misspelt = "```sh\n  kubectl apply -f - <<'END'\n  apiVersion: vpc.apoxy.dev/v1alpha1\n  kind: VPCNetwork\n  metadata: {name: a}\n  spec: {dsn: {}}\n  END\n```\n";
    let [found] = &manifests_in(sandbox::write("page.md", misspelt).as_ref())[..] else { panic!("no heredoc found") };
    assert!(
        apply(&[format!("--filename={}", sandbox::write("misspelt.yaml", found))]).unwrap_err().contains("spec.dsn")
    );
}

pub fn every_link_in_the_manual_leads_to_a_page_and_a_heading() {
    let others = ["CHANGELOG.md", "CONTRIBUTING.md"].map(|name| repository().join(name));
    let (mut links, mut broken) = (0, Vec::new());
    for page in pages().into_iter().chain(others) {
        let contents = fs::read_to_string(&page).unwrap();
        let targets = contents.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                || fs::read_to_string(&file).unwrap().lines().filter_map(anchor_of).any(|it| it == anchor);
            links += 1;
            if !file.exists() || !anchor.is_empty() && !has_heading() {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    assert!(links > 100 && broken.is_empty(), "of {links} links, these are broken: {broken:#?}");
}

/// Returns the anchor that GitHub gives the line, if it is a heading.
fn anchor_of(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    Some(title.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect())
}

pub(super) fn pages() -> Vec<PathBuf> {
    let files = ["docs", "docs/how-to", "docs/reference", "docs/internals"].into_iter().flat_map(files_in);
    files.filter(|path| path.is_file()).chain([repository().join("README.md")]).collect()
}

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path())
}

/// Creates the object's namespace and a pod's ServiceAccount, which even a dry run needs.
fn provide_for(cluster: &Cluster, object: &Value) {
    let namespace = String::leak(object["metadata"]["namespace"].as_str().unwrap_or("default").to_owned());
    cluster.api.try_create(Kind::v1("", "Namespace"), namespace, json!({})).ok();
    let account = object["spec"]["serviceAccountName"].as_str().unwrap_or("default");
    cluster.api.try_create(Kind::v1("", "ServiceAccount").within(namespace), account, json!({})).ok();
}

fn manifests_in(path: &Path) -> Vec<String> {
    let contents = fs::read_to_string(path).unwrap();
    let blocks = match path.extension().and_then(|extension| extension.to_str()) {
        Some("md") => blocks_in(&contents),
        Some("yaml") => vec![contents],
        _ => Vec::new(),
    };
    let has = |document: &str, key| document.lines().any(|line| line.starts_with(key));
    let documents = blocks.iter().flat_map(|block| block.split("\n---\n"));
    documents.filter(|document| has(document, "apiVersion:") && has(document, "kind:")).map(str::to_owned).collect()
}

/// Returns the bodies of YAML code blocks and of heredocs, without their indentation.
fn blocks_in(page: &str) -> Vec<String> {
    let (mut lines, mut blocks) = (page.lines(), Vec::new());
    while let Some(line) = lines.next() {
        let heredoc =
            line.split_once("<<").and_then(|(_, rest)| rest.trim_start_matches('-').split_whitespace().next());
        let heredoc = heredoc
            .map(|word| word.trim_matches(['\'', '"']))
            .filter(|word| word.chars().all(|c| c.is_ascii_uppercase()));
        let Some(end) = heredoc.or(["```yaml", "```yml"].contains(&line.trim()).then_some("```")) else { continue };
        let body: Vec<_> = lines.by_ref().take_while(|line| line.trim() != end).collect();
        let indent = body.first().map_or(0, |first| first.len() - first.trim_start().len());
        blocks.push(body.iter().map(|line| format!("{}\n", line.get(indent..).unwrap_or_default())).collect());
    }
    blocks
}
