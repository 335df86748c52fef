//! What a command prints: a table, or one JSON object.

use std::io::Write;
use std::process::ExitCode;

use serde_json::{Map, Value};

/// An empty report prints nothing, as a command's second process must.
#[derive(Default)]
pub struct Report {
    object: Map<String, Value>,
    table: Vec<(&'static str, String)>,
    failure: Option<String>,
}

impl Report {
    /// The report of a command that could not finish.
    pub fn fatal(error: &anyhow::Error) -> Self {
        let message = format!("{error:#}");
        let object = Map::from_iter([("error".into(), message.clone().into())]);
        Self { object, table: Vec::new(), failure: Some(message) }
    }

    /// Adds a value, with its JSON key and its label in the table.
    pub fn row(mut self, key: &str, label: &'static str, value: impl Into<Value>) -> Self {
        let value = value.into();
        self.table.push((label, value.as_str().map_or_else(|| value.to_string(), str::to_owned)));
        self.object.insert(key.into(), value);
        self
    }

    /// Makes the command fail with `message`, if there is one, after it has printed its rows.
    pub fn failing(self, message: Option<String>) -> Self {
        Self { failure: message, ..self }
    }

    pub fn print(self, json: bool) -> ExitCode {
        let width = self.table.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        let text = match json {
            true if self.object.is_empty() => String::new(),
            true => format!("{}\n", Value::Object(self.object)),
            false => self
                .table
                .iter()
                .map(|(label, value)| format!("{label:width$}  {value}\n"))
                .collect(),
        };
        let unwritten = std::io::stdout().write_all(text.as_bytes()).err();
        let failure =
            self.failure.or(unwritten.map(|error| format!("could not print the result: {error}")));
        failure.map_or(ExitCode::SUCCESS, |message| {
            eprintln!("tagwire: {message}");
            ExitCode::FAILURE
        })
    }
}
