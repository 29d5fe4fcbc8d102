//! The part of the page that describes the set-up and the caveats of the figures.

use maud::{Markup, html};
use outboard_proto::format_bytes;

use super::results::by_memory;
use super::series::run_name;
use super::{BenchMode, Configuration, HostInfo, SavedRun};
use crate::flags::distinct;
use crate::words::{cores, plural};

/// A caveat that applies to every figure of a run.
#[derive(PartialEq)]
pub struct Caveat {
    pub label: &'static str,
    pub text: String,
    pub is_grave: bool,
}

fn list(names: impl Iterator<Item = String>) -> Option<String> {
    Some(distinct(names).join(", ")).filter(|list| !list.is_empty())
}

/// The warning for a machine whose load average for each core was this high before the measuring began.
pub fn load_warning(load_per_core: f64) -> Option<String> {
    (load_per_core >= 0.5).then(|| {
        format!("The load average was {load_per_core:.1} for each core at the start, and other work distorts the times.")
    })
}

pub fn caveats(runs: &[SavedRun]) -> Vec<Caveat> {
    distinct(by_memory(runs).iter().flat_map(|runs| caveats_on_one_memory(runs)))
}

fn caveats_on_one_memory(runs: &[SavedRun]) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let whose = if runs.len() > 1 { format!("{}: ", run_name(runs, index)) } else { String::new() };
        let mut add = |label, is_grave, text: Option<String>| {
            caveats.extend(text.map(|text| Caveat { label, text: format!("{whose}{text}"), is_grave }));
        };
        let wrong = run.wrong().map(|one| {
            format!(
                "{} of {} by {}",
                one.collective,
                format_bytes(one.bytes),
                run.configurations[one.configuration].name()
            )
        });
        add(
            "Wrong results",
            true,
            list(wrong).map(|cases| format!("These are left out of the figures: {cases}.")),
        );
        let emulated = |what| format!("{what}. The figures show that it works, and say nothing of hardware.");
        add("Emulated", true, run.emulated.as_ref().map(emulated));
        add(
            "Debug build",
            true,
            run.debug_build.then(|| "Its times mean little. Build with --release.".into()),
        );
        add("Loaded machine", false, load_warning(run.load_per_core));
        add(
            "Unfinished",
            false,
            (!run.complete).then(|| "This was saved before the last repeat had ended.".into()),
        );
        let on_host = run.configurations.iter().filter(|configuration| configuration.agent_on_host);
        let no_dpu =
            |fabrics| format!("On {fabrics} the agents ran on host cores, which a DPU would have left free.");
        add(
            "No DPU",
            false,
            list(on_host.filter_map(|configuration| configuration.fabric.clone())).map(no_dpu),
        );
        let has_mpi = run
            .measurements
            .iter()
            .map(|one| &run.configurations[one.configuration])
            .any(|configuration| configuration.progress == BenchMode::Mpi && !configuration.mpi_over_tcp);
        let has_wire = run.configurations.iter().any(|configuration| configuration.agents > Some(1));
        let shared = "MPI is free to use shared memory, while outboard sends every byte through its fabric.";
        add("One machine", false, (has_mpi && has_wire && run.hosts.len() == 1).then(|| shared.into()));
        let missing = run
            .configurations
            .iter()
            .filter(|configuration| configuration.missing.is_some())
            .map(Configuration::name);
        add(
            "Missing",
            false,
            list(missing).map(|names| format!("Could not run: {names}. The set-up says why.")),
        );
    }
    caveats
}

/// The scale of a run, in a line.
pub fn outline(run: &SavedRun) -> String {
    let hosts = match &run.hosts[..] {
        [only] => format!("one machine with {}", plural(only.cores, "core")),
        hosts => plural(hosts.len(), "host"),
    };
    let fabrics = list(run.configurations.iter().filter_map(|configuration| configuration.fabric.clone()));
    let (ranks, repeats) = (plural(run.ranks, "rank"), plural(run.repeats(), "repeat"));
    let parts = [Some(format!("{ranks} on {hosts}")), fabrics, Some(repeats), Some(run.when())];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

fn hardware(host: &HostInfo) -> String {
    let ports = host.ports.iter().map(|port| {
        format!(
            "; {} ({}, {})",
            port.name,
            port.link_layer,
            if port.software { "in software" } else { &port.rate }
        )
    });
    format!(
        "{}, {}, Linux {}{}",
        host.cpu,
        plural(host.cores, "core"),
        host.kernel,
        ports.collect::<String>()
    )
}

fn driver(configuration: &Configuration) -> String {
    let count = |noun| plural(configuration.agents.unwrap_or(0), noun);
    let (link, library) = (
        configuration.link.as_deref().unwrap_or_default(),
        configuration.library.as_deref().unwrap_or_default(),
    );
    let agents = match configuration.agent_on_host {
        true => format!("{} on host cores", count("agent")),
        false => format!("{} across the {link} link", count("agent")),
    };
    match configuration.progress {
        BenchMode::Host => format!("{}, inside wait", count("rank")),
        BenchMode::Thread => count("progress thread"),
        BenchMode::Offload => agents,
        BenchMode::MpiLayer => format!("{agents}, under {library}"),
        BenchMode::Mpi | BenchMode::MpiBlocking => library.into(),
    }
}

/// The path that the data of configuration `index` took, if it crossed an RDMA fabric.
fn data_path(run: &SavedRun, index: usize) -> Option<&'static str> {
    let configuration = &run.configurations[index];
    let figures = || run.measurements.iter().filter(|one| one.configuration == index).map(|one| &one.figures);
    if figures().any(|figures| figures.direct_bytes > Some(0)) {
        Some("Data took the direct path, from host to host.")
    } else if configuration.agents > Some(1)
        && configuration.fabric.as_deref() != Some("tcp")
        && figures().any(|figures| figures.staged_bytes > Some(0))
    {
        Some("Data was staged in the pool.")
    } else {
        None
    }
}

fn step(run: &SavedRun) -> String {
    let Some(division) = &run.step_cores else {
        return "Ranks and agents stayed where they were started.".into();
    };
    let mut text =
        format!("Ranks were pinned to {} and agents to {}.", cores(&division.ranks), cores(&division.agents));
    if run.configurations.iter().any(|configuration| configuration.missing.is_none() && !configuration.pinned)
    {
        text += " MPI's ranks, which spin and so cannot share a core, had all the cores for the same work.";
    }
    text
}

/// The set-up of `runs[index]`. Its siblings are among `all_runs`.
pub fn section(runs: &[SavedRun], index: usize, all_runs: &[SavedRun]) -> Markup {
    let run = &runs[index];
    let siblings = all_runs.iter().filter(|other| other.is_sibling_of(run));
    let memory: Vec<_> = [run].into_iter().chain(siblings).map(|run| run.buffers.describe()).collect();
    let tunings =
        distinct(run.configurations.iter().filter_map(|configuration| {
            Some((configuration.fabric.as_ref()?, configuration.tuning.as_ref()?))
        }));
    html! {
        article.card.setup {
            @if runs.len() > 1 { h3 { (run_name(runs, index)) } }
            dl {
                dt { "Job" }
                dd { (plural(run.ranks, "rank")) " under " (run.launcher) ", started " (run.when()) }
                dt { "Hosts" }
                dd {
                    @for kind in distinct(run.hosts.iter().map(hardware)) {
                        @let names = run.hosts.iter().filter(|host| hardware(host) == kind).map(|host| host.name.clone());
                        div { b { (list(names).unwrap_or_default()) } ": " (kind) }
                    }
                }
                dt { "Data" }
                dd { "f32, summed where it is reduced, out of place, in " (memory.join(" and ")) }
                dt { "Step" }
                dd { (step(run)) }
                dt { "Tuning" }
                dd {
                    @if tunings.is_empty() { "The built-in table" }
                    @for (fabric, text) in tunings { details { summary { "A file, on " (fabric) } pre { (text) } } }
                }
                dt { "Command" }
                dd { code { (run.command.join(" ")) } " (release " (run.release) ")" }
            }
            table.configurations {
                thead { tr { th { "Configuration" } th { "Fabric" } th { "Run by" } } }
                tbody {
                    @for (index, configuration) in run.configurations.iter().enumerate() {
                        tr {
                            th scope="row" { (configuration.progress.describe()) }
                            td { (configuration.fabric.as_deref().unwrap_or(if configuration.mpi_over_tcp { "tcp" } else { "its own choice" })) }
                            td {
                                @if let Some(reason) = &configuration.missing { span.missing { "Missing" } " " (reason) }
                                @else { (driver(configuration)) }
                                @if let Some(path) = data_path(run, index) { div.faint { (path) } }
                                @if let Some(note) = &configuration.note { div.faint { "Started for this run: " (note) } }
                            }
                        }
                    }
                }
            }
        }
    }
}
