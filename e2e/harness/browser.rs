//! A person at a page: in a real Chromium that the product starts or, at the identity provider's, more cheaply with curl.

use std::{
    fs::{self, File, Permissions},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    process::Command,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::unistd::geteuid;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use super::{
    api::{items, text},
    host::{self, Host},
    process::{run, try_run},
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

pub struct Chromium {
    socket: WebSocket<TcpStream>,
    /// The DevTools events that have come so far.
    pub events: Vec<Value>,
}

impl Chromium {
    pub fn attach(host: &Host) -> Self {
        Self::attach_in(&host.network())
    }

    /// Attaches to a Chromium that runs in this network namespace.
    pub fn attach_in(network: &File) -> Self {
        let page = wait::until_some("Chromium's page", || {
            let list =
                || try_run(Command::new("curl").args(["--disable", "-sf", &format!("http://{DEVTOOLS}/json/list")]));
            let targets: Value = serde_json::from_str(&host::enter(network, list).ok()?).ok()?;
            items(&targets).iter().find(|target| target["type"] == "page").cloned()
        });
        let stream = host::enter(network, || TcpStream::connect(DEVTOOLS).unwrap());
        stream.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
        Self { socket: tungstenite::client(text(&page["webSocketDebuggerUrl"]), stream).unwrap().0, events: Vec::new() }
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
    pub fn evaluate(&mut self, expression: &str) -> String {
        text(&self.call("Runtime.evaluate", json!({"expression": expression}))["result"]["value"])
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.socket.send(Message::text(json!({"id": 1, "method": method, "params": params}).to_string())).unwrap();
        loop {
            let mut message: Value = serde_json::from_str(self.socket.read().unwrap().to_text().unwrap()).unwrap();
            if message["id"] == 1 {
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    /// Returns the text of each element that the selector finds, with its white space collapsed.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!(
            "[...document.querySelectorAll({})].map(it => it.innerText.replace(/\\s+/g, ' ').trim())",
            json!(selector)
        );
        serde_json::from_str(&self.evaluate(&format!("JSON.stringify({all})"))).unwrap_or_default()
    }

    /// Waits for an element with this text. The text may have parts, separated by ` … `.
    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, wanted: &str) {
        wait::until_eq(Ok(()), || {
            let texts = self.texts(selector);
            let is_found = texts.iter().any(|text| wanted.split(" … ").all(|part| text.contains(part)));
            if is_found { Ok(()) } else { Err(format!("no {selector} has {wanted:?} in {:?}", self.texts("body"))) }
        });
    }

    /// Gives the focus to the first such element that has this text, and presses Enter.
    #[track_caller]
    pub fn activate(&mut self, selector: &str, wanted: &str) {
        let find = format!(
            "[...document.querySelectorAll({})].find(it => it.innerText.includes({}))",
            json!(selector),
            json!(wanted)
        );
        let focus = format!("(it => (it?.focus(), String(it === document.activeElement)))({find})");
        wait::until(&format!("{selector} with {wanted:?} to take the focus"), || self.evaluate(&focus) == "true");
        self.press("Enter");
    }

    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Enter" => (13, "\r"),
            "Tab" => (9, ""),
            "Escape" => (27, ""),
            character => (0, character),
        };
        for kind in ["keyDown", "keyUp"] {
            self.call(
                "Input.dispatchKeyEvent",
                json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code}),
            );
        }
    }

    pub fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({"text": text}));
    }

    /// Saves a picture of the window where it outlasts the sandbox, in `target/tmp/screenshots`.
    pub fn save_screenshot(&mut self, name: &str) {
        let (folder, picture) =
            (scratch().with_file_name("screenshots"), self.call("Page.captureScreenshot", json!({})));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{name}.png")), BASE64_STANDARD.decode(text(&picture["data"])).unwrap()).unwrap();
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
