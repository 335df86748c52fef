//! What a command prints: a table, or one JSON object.

use std::io::Write;
use std::process::ExitCode;

use serde_json::{Map, Value};

/// An empty report prints nothing, as a command's second process must.
#[derive(Default)]
pub struct Report {
    object: Map<String, Value>,
    table: Vec<(&'static str, String)>,
    /// What follows the table, with an empty line before each.
    paragraphs: Vec<String>,
    failure: Option<String>,
    /// The exit status, if it does not fail.
    status: u8,
}

impl Report {
    /// The report of a command that could not finish.
    pub fn fatal(error: &anyhow::Error) -> Self {
        Self::default().cut_short(error)
    }

    /// The report of a command whose JSON `object` and `text` are made already.
    pub fn of(object: Value, text: String) -> Self {
        let object = if let Value::Object(object) = object { object } else { Map::new() };
        Self { object, paragraphs: vec![text], ..Self::default() }
    }

    /// Keeps what a command had found before it could not go on.
    pub fn cut_short(mut self, error: &anyhow::Error) -> Self {
        let message = format!("{error:#}");
        self.object.insert("error".into(), message.clone().into());
        self.failing(Some(message))
    }

    /// Adds a value, with its JSON key and its label in the table.
    pub fn row(mut self, key: &str, label: &'static str, value: impl Into<Value>) -> Self {
        let value = value.into();
        self.table.push((label, cell(&value)));
        self.object.insert(key.into(), value);
        self
    }

    /// Adds a value that people get as a paragraph of `text`, unless that is empty.
    pub fn paragraph(mut self, key: &str, value: impl Into<Value>, text: String) -> Self {
        self.object.insert(key.into(), value.into());
        self.paragraphs.push(text);
        self
    }

    /// Makes the command fail with `message`, if there is one, after it has printed its rows.
    pub fn failing(self, message: Option<String>) -> Self {
        Self { failure: message, ..self }
    }

    /// The report of a command that passes on another's exit status.
    pub fn status(status: u8) -> Self {
        Self { status, ..Self::default() }
    }

    #[cfg(test)]
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn text(&self) -> String {
        let table = columns(self.table.iter().map(|(label, value)| [*label, value]));
        let parts = [&table].into_iter().chain(&self.paragraphs).filter(|part| !part.is_empty());
        parts.map(String::as_str).collect::<Vec<_>>().join("\n")
    }

    pub fn print(self, json: bool) -> ExitCode {
        let text = match json {
            true if self.object.is_empty() => String::new(),
            true => format!("{}\n", Value::Object(self.object)),
            false => self.text(),
        };
        let unwritten = std::io::stdout().write_all(text.as_bytes()).err();
        let failure =
            self.failure.or(unwritten.map(|error| format!("could not print the result: {error}")));
        failure.map_or(self.status.into(), |message| {
            eprintln!("tagwire: {message}");
            ExitCode::FAILURE
        })
    }
}

/// A value as people read it.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Lines whose cells are aligned.
pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [impl ToString; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| cell.to_string())).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
