//! The agent's log: text for people, or JSON in Elastic Common Schema, on standard error.

pub mod filter;
mod queue;

use std::fmt;
use std::io::{self, IsTerminal};
use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{EnvFilter, Registry, reload};

use self::queue::QueueWriter;
pub use self::queue::{flush, lost_lines};
use crate::config::AgentConfig;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Text,
    Json,
}

/// Changes what a running agent logs.
pub struct LogFilter(reload::Handle<EnvFilter, Registry>);

impl LogFilter {
    pub fn set(&self, config: &AgentConfig) {
        self.0.reload(filter_of(config)).expect("the log lasts as long as the process");
    }
}

fn filter_of(config: &AgentConfig) -> EnvFilter {
    filter::parse(&config.log).expect("the config has been checked")
}

pub fn start(config: &AgentConfig) -> LogFilter {
    queue::start();
    let (filter, handle) = reload::Layer::new(filter_of(config));
    let logs = tracing_subscriber::registry().with(filter);
    let lines = tracing_subscriber::fmt::layer().with_writer(|| QueueWriter);
    match config.log_format.0 {
        Format::Text => logs.with(lines.with_ansi(io::stderr().is_terminal()).with_target(false)).init(),
        Format::Json => logs.with(lines.event_format(Ecs { name: config.name.clone() })).init(),
    }
    LogFilter(handle)
}

/// Writes why the agent is about to end, as plain text after all earlier lines. It waits only for a bounded time.
pub fn write_fatal(cause: &str) {
    queue::push(format!("outboard-agent: {}\n", cause.trim_end()).into_bytes());
    flush();
}

struct Ecs {
    name: String,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Ecs
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let (mut own, about) = (fields.0, event.metadata());
        let mut record = json!({
            "@timestamp": humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            "log.level": about.level().as_str().to_lowercase(),
            "log.logger": about.target(),
            "message": own.remove("message").unwrap_or("".into()),
            "ecs.version": "8.11.0",
            "event.dataset": "outboard.agent",
            "service.name": "outboard-agent",
            "service.version": env!("CARGO_PKG_VERSION"),
            "service.node.name": self.name,
            "process.pid": std::process::id(),
        });
        for (name, value) in own {
            let key = match name.as_str() {
                "error" => "error.message".into(),
                "fault" => "error.type".into(),
                _ => format!("outboard.{name}"),
            };
            record[key] = value;
        }
        writeln!(line, "{record}")
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        // An event of a whole team lists its local ranks, and a search for any one of them should find it.
        let ranks = (field.name() == "rank").then(|| serde_json::from_str::<Vec<u32>>(&text).ok()).flatten();
        self.0.insert(field.name().into(), ranks.map_or(text.into(), Value::from));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        // An id is logged as text, because it may not fit Elasticsearch's signed integers.
        let is_id = matches!(field.name(), "team" | "node");
        self.0.insert(field.name().into(), if is_id { format!("{value:016x}").into() } else { value.into() });
    }
}
