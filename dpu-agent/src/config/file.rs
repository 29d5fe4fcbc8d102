//! Reads a config file, lays the flags over it, and says on which line a mistake is.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_transport::verbs::RdmaConfig;
use toml::de::DeTable;
use toml::{Table, Value};

use super::{AgentConfig, VERSION};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The keys that take a list, and what to tell someone who has given one value.
const LISTS: [(&str, &str); 4] = [
    (
        "fabric",
        "there may be several, so start each with [[fabric]], in two pairs of brackets, and give its `kind`",
    ),
    ("listen", "it is a list, so write it in brackets, as in listen = [\"127.0.0.1:7470\"]"),
    ("links", "it is a list, so write it in brackets, as in links = [\"shm\"]"),
    ("cores", "it is a list, so write it in brackets, as in cores = [1, 2]"),
];

impl AgentConfig {
    /// The checked config: the defaults, then the file, then `settings`, whose keys are dotted.
    pub fn load(file: Option<&Path>, settings: &[(String, Value)]) -> Result<Self> {
        let parse = |file| read(file).and_then(|text| Self::parse(&text, settings));
        let mut config = match file {
            Some(file) => parse(file).with_context(|| file.display().to_string())?,
            None => Self::parse("", settings)?,
        };
        // A path in the file starts from the file's folder, and one in a flag from the current folder.
        let resolve = |key: &str, path: &Path| {
            let folder = file.and_then(Path::parent).filter(|_| settings.iter().all(|(set, _)| set != key));
            folder.unwrap_or("".as_ref()).join(path)
        };
        if let Some(credentials) = &mut config.credentials {
            // Credentials that are only in the current folder are found there too.
            let beside = resolve("credentials", credentials);
            if beside.exists() || !credentials.exists() {
                *credentials = beside;
            }
        }
        config.handover_file = config.handover_file.map(|file| resolve("handover_file", &file));
        if let Some(tuning) = &config.tuning_file {
            let path = resolve("tuning", tuning);
            config.tuning = outboard_driver::tuning::load(&path)
                .with_context(|| format!("the tuning file {}", path.display()))?;
        }
        Ok(config)
    }

    pub(super) fn parse(text: &str, settings: &[(String, Value)]) -> Result<Self> {
        let mut table: Table = text.parse()?;
        let place = |key: &str| match line_of(text, key) {
            Some(line) if settings.iter().all(|(set, _)| set != key) => format!("line {line}: {key}"),
            _ => key.into(),
        };
        // The version is checked first. A later format may have new keys, and reporting those as unknown would mislead.
        if let Some(version) = table.get("version").filter(|&version| *version != VERSION.into()) {
            bail!("{}: this release reads version {VERSION}, not {version}", place("version"));
        }
        for (key, remedy) in LISTS {
            ensure!(table.get(key).is_none_or(Value::is_array), "{}: {remedy}", place(key));
        }
        let mut config: Self = toml::from_str(text)?;
        for (key, value) in settings {
            config = set(&mut table, key, value).with_context(|| format!("{key} on the command line"))?;
        }
        config.normalize_addresses();
        config.default_rdma = RdmaConfig::from_env()?;
        config.check().map_err(|(key, problem)| anyhow!("{}: {problem}", place(key)))?;
        Ok(config)
    }
}

fn read(file: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over 1 MiB, so it is no config");
    Ok(text)
}

fn set(table: &mut Table, dotted: &str, value: &Value) -> Result<AgentConfig> {
    let mut keys = dotted.split('.');
    let last = keys.next_back().unwrap_or_default();
    let mut inner = &mut *table;
    for key in keys {
        let entry = inner.entry(key).or_insert_with(|| Table::new().into());
        inner = entry.as_table_mut().with_context(|| format!("{key} has no keys inside it"))?;
    }
    inner.insert(last.into(), value.clone());
    table.clone().try_into().map_err(|error: toml::de::Error| anyhow!("{}", error.message()))
}

fn line_of(text: &str, dotted: &str) -> Option<usize> {
    let document = DeTable::parse(text).ok()?;
    let mut keys = dotted.split('.');
    let first = document.get_ref().get(keys.next()?)?;
    let value = keys.try_fold(first, |value, key| value.get_ref().get(key))?;
    Some(text[..value.span().start].matches('\n').count() + 1)
}
