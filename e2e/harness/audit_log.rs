//! Reads the events in a relay's output, as a log collector would.

use serde_json::Value;

use super::{wait, world::Role};

pub fn events_in(log: &str) -> impl Iterator<Item = Value> {
    log.lines().filter(|line| line.starts_with('{')).filter_map(|line| serde_json::from_str(line).ok())
}

/// Returns whether `value` has all that `pattern` has. An array must match element by element.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, field)| fits(&value[name], field)),
        (Value::Array(all), Value::Array(wanted)) => {
            all.len() == wanted.len() && all.iter().zip(wanted).all(|(one, it)| fits(one, it))
        }
        _ => value == pattern,
    }
}

#[track_caller]
pub fn wait_for_event(log: impl Fn() -> String, pattern: Value) -> Value {
    wait::until_some(&format!("an event with {pattern}"), || events_in(&log()).find(|event| fits(event, &pattern)))
}

impl Role {
    pub fn events(&self, pattern: Value) -> Vec<Value> {
        events_in(&self.process.log()).filter(|event| fits(event, &pattern)).collect()
    }

    #[track_caller]
    pub fn event(&self, pattern: Value) -> Value {
        wait_for_event(|| self.process.log(), pattern)
    }
}
