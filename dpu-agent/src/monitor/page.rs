//! A recorder for the `metrics` crate that renders Prometheus' text format.
//!
//! The stock exporter takes a histogram one sample at a time, while the progress thread has counted millions into
//! buckets already.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

#[derive(Default)]
struct Family {
    help: String,
    kind: &'static str,
    /// The value of each series, by its rendered labels. A gauge holds the bits of an `f64`.
    values: BTreeMap<String, Arc<AtomicU64>>,
    /// The rendered series of a histogram.
    lines: String,
}

#[derive(Default)]
pub struct Page(Mutex<BTreeMap<String, Family>>);

fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<String> =
        pairs.into_iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect();
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Page {
    fn with<T>(&self, name: &str, act: impl FnOnce(&mut Family) -> T) -> T {
        act(self.0.lock().expect("a panic aborts").entry(name.into()).or_default())
    }

    fn value(&self, key: &Key, kind: &'static str) -> Arc<AtomicU64> {
        let labels = labels(key.labels().map(|label| (label.key(), label.value())));
        self.with(key.name(), |family| {
            family.kind = kind;
            family.values.entry(labels).or_default().clone()
        })
    }

    /// Adds a histogram of times. Each bucket is a bound in nanoseconds, and the count up to it.
    pub fn histogram(
        &self,
        name: &str,
        pairs: &[(&str, &str)],
        buckets: &[(u64, u64)],
        count: u64,
        sum: u64,
    ) {
        let bounds = buckets.iter().map(|&(bound, count)| (seconds(bound).to_string(), count));
        self.with(name, |family| {
            family.kind = "histogram";
            for (bound, count) in bounds.chain([("+Inf".into(), count)]) {
                let labels = labels(pairs.iter().copied().chain([("le", bound.as_str())]));
                let _ = writeln!(family.lines, "{name}_bucket{labels} {count}");
            }
            let labels = labels(pairs.iter().copied());
            let _ =
                writeln!(family.lines, "{name}_sum{labels} {}\n{name}_count{labels} {count}", seconds(sum));
        });
    }

    /// Renders the page. Counters hold whole numbers, so a counter whose name ends in `_seconds_total` is kept in
    /// nanoseconds and converted here.
    pub fn render(&self) -> String {
        let mut text = String::new();
        let families = self.0.lock().expect("a panic aborts");
        for (name, Family { help, kind, values, lines }) in
            families.iter().filter(|(_, f)| !f.kind.is_empty())
        {
            let _ = write!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}");
            for (labels, value) in values {
                let _ = match (*kind, value.load(Ordering::Relaxed)) {
                    ("gauge", bits) => writeln!(text, "{name}{labels} {}", f64::from_bits(bits)),
                    (_, time) if name.ends_with("_seconds_total") => {
                        writeln!(text, "{name}{labels} {}", seconds(time))
                    }
                    (_, count) => writeln!(text, "{name}{labels} {count}"),
                };
            }
        }
        text
    }
}

impl Recorder for Page {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.with(name.as_str(), |family| family.help = help.into_owned());
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.describe_counter(name, unit, help);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.describe_counter(name, unit, help);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.value(key, "counter"))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.value(key, "gauge"))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        unreachable!("{} must be counted into buckets, and added with Page::histogram", key.name())
    }
}
