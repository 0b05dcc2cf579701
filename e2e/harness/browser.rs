//! A person at the identity provider's pages: in a real Chromium that the agent starts, or more cheaply with curl.

use std::{
    fs::{self, Permissions},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
};

use nix::unistd::geteuid;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use super::{
    api::{items, text},
    host::Host,
    process::run,
    sandbox::{self, scratch, tool},
    wait,
};

const DEVTOOLS: &str = "127.0.0.1:9222";

/// Returns a program for `BROWSER`, which opens its argument in a Chromium that `Chromium::attach` can drive.
pub fn chromium_launcher() -> String {
    let flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
                 --ignore-certificate-errors --remote-debugging-port=9222";
    let (program, folder) = (tool("chromium"), scratch().join("chromium"));
    // Chromium's own sandbox refuses to run as root.
    let as_root = if geteuid().is_root() { "--no-sandbox" } else { "" };
    let script = format!(
        "#!/bin/sh\nHOME='{0}' exec '{1}' {flags} {as_root} --user-data-dir='{0}' \"$1\" >'{0}.log' 2>&1\n",
        folder.display(),
        program.display()
    );
    let path = sandbox::write("browser", script);
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

pub struct Chromium(WebSocket<TcpStream>);

impl Chromium {
    pub fn attach(host: &Host) -> Self {
        let page = wait::until_some("Chromium's page", || {
            let targets: Value =
                serde_json::from_str(&host.fetch(&format!("http://{DEVTOOLS}/json/list")).ok()?).ok()?;
            items(&targets).iter().find(|target| target["type"] == "page").cloned()
        });
        let stream = host.enter(|| TcpStream::connect(DEVTOOLS).unwrap());
        stream.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
        Self(tungstenite::client(text(&page["webSocketDebuggerUrl"]), stream).unwrap().0)
    }

    /// Types the name and a password, and presses each page's button. Returns the text of the page that has none.
    pub fn log_in(&mut self, user: &str) -> String {
        let step = format!(
            "(() => {{
                if (document.readyState != 'complete' || window.isPressed) return '';
                const button = document.querySelector('button[type=submit]');
                if (!button) return document.body.innerText;
                for (const field of document.querySelectorAll('[name=login], [name=password]')) field.value = '{user}';
                window.isPressed = true;
                button.click();
                return '';
            }})()"
        );
        wait::until_some("the login's last page", || Some(self.evaluate(&step)).filter(|page| !page.is_empty()))
    }

    /// Returns an empty string while the page is being replaced.
    fn evaluate(&mut self, expression: &str) -> String {
        let request = json!({"id": 1, "method": "Runtime.evaluate", "params": {"expression": expression}});
        self.0.send(Message::text(request.to_string())).unwrap();
        let answer: Value = serde_json::from_str(self.0.read().unwrap().to_text().unwrap()).unwrap();
        text(&answer["result"]["result"]["value"])
    }
}

/// Opens `url` on `host`, and submits each page's form as `user`. Returns the page that has none, and whether any has
/// asked for a password. Each user's cookies are kept, as in their browser.
pub fn log_in_with_curl(host: &Host, url: &str, user: &str) -> (String, bool) {
    let (jar, origin) = (scratch().join(format!("cookies-{user}")), Vec::from_iter(url.split('/').take(3)).join("/"));
    let open = |url: &str, fields: &[String]| {
        let mut curl = host.command("curl");
        curl.args(["--disable", "-sSL", "--insecure", "--max-time", "60", "--cookie"])
            .arg(&jar)
            .arg("--cookie-jar")
            .arg(&jar);
        run(curl.args(fields.iter().flat_map(|field| ["--data-urlencode", field])).arg(url))
    };
    let attribute =
        |tag: &str, name: &str| Some(tag.split_once(&format!(" {name}=\""))?.1.split('"').next()?.to_owned());
    let (mut page, mut has_asked) = (open(url, &[]), false);
    for _ in 0..10 {
        let Some((_, form)) = page.split_once("<form") else { return (page, has_asked) };
        let form = form.split("</form>").next().unwrap().replace('\n', " ");
        let field =
            |tag| Some(format!("{}={}", attribute(tag, "name")?, attribute(tag, "value").unwrap_or(user.to_owned())));
        let (action, fields) =
            (attribute(&form, "action").unwrap(), Vec::from_iter(form.split("<input").filter_map(field)));
        has_asked |= form.contains("password");
        page = open(&if action.starts_with('/') { format!("{origin}{action}") } else { action }, &fields);
    }
    panic!("the provider's forms do not end: {page}");
}
