//! `report.html`. It has no script and loads nothing, and the template escapes all text.

use maud::{DOCTYPE, Markup, PreEscaped, Render, html};
use outboard_proto::{Collective, format_bytes};

use super::chart::{self, Pen};
use super::results::{by_memory, first_of_each_job};
use super::series::{
    self, BANDWIDTH, HOST_CPU, LATE_STEP, LATENCY, Metric, OVERLAP, STEP, STEP_OVER_WORK, TAIL,
};
use super::verdict::{SizeResult, Verdict, times, verdicts};
use super::{Comparison, SavedRun, Series, setup};
use crate::flags::distinct;
use crate::measure::BenchCase;

pub const CHARTS: [&Metric; 8] =
    [&LATENCY, &BANDWIDTH, &OVERLAP, &HOST_CPU, &STEP, &STEP_OVER_WORK, &LATE_STEP, &TAIL];

pub fn html(runs: &[SavedRun]) -> String {
    let (collectives, verdicts) = (series::collectives(runs), verdicts(runs));
    let (jobs, groups) = (first_of_each_job(runs), by_memory(runs));
    let labels =
        distinct(runs.iter().map(|run| run.label.as_str()).filter(|label| !label.is_empty())).join(", ");
    let body = html! {
        header {
            div {
                h1 { "Does offload pay?" }
                @for run in &jobs {
                    p.outline { @if !run.label.is_empty() { b { (run.label) } " · " } (setup::outline(run)) }
                }
            }
            nav {
                @for collective in &collectives { a href={ "#" (collective) } { (collective) } }
                a href="#setup" { "set-up" }
                a href="#method" { "method" }
            }
        }
        main {
            section #verdict aria-label="Verdict" {
                ul.caveats {
                    @for caveat in setup::caveats(runs) {
                        li.grave[caveat.is_grave] { b { (caveat.label) "." } " " (caveat.text) }
                    }
                }
                div.pairs { @for verdict in &verdicts { (card(verdict)) } }
                @if verdicts.is_empty() {
                    p.card { "There is no verdict, since offload was not measured beside another configuration." }
                } @else {
                    p.key {
                        span.win { "2.0×" } " twice as good " span.loss { "0.50×" } " half as good "
                        span.noise { "≈" } " within noise"
                    }
                }
            }
            @for &collective in &collectives {
                section id=(collective) { @for runs in &groups { (charts(runs, collective)) } }
            }
            section #setup {
                h2 { "Set-up" }
                @for index in 0..jobs.len() { (setup::section(&jobs, index, runs)) }
            }
            (method())
        }
    };
    document(
        &format!("outboard compare{}{labels}", if labels.is_empty() { "" } else { ": " }),
        html! {},
        body,
    )
}

/// A whole page in the style of the report, with `more_style` added to it.
pub fn document(title: &str, more_style: impl Render, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) (more_style) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

fn cell(cell: Option<&SizeResult>) -> Markup {
    let Some(&SizeResult { outcome, gain }) = cell else { return html! { td { "–" } } };
    let ratio = if gain >= 1.0 {
        format!("{}×", times(gain))
    } else {
        format!("{gain:.*}×", if gain < 0.01 { 3 } else { 2 })
    };
    html! {
        @match outcome {
            Comparison::Win => td.win { (ratio) },
            Comparison::Loss => td.loss { (ratio) },
            Comparison::Noise => td.noise title={ (ratio) ", within noise" } { "≈" },
            Comparison::Unknown => td.noise title="too few repeats" { (ratio) "?" },
        }
    }
}

fn card(verdict: &Verdict) -> Markup {
    let (headline, rest) = verdict.sentences();
    let sizes = || verdict.figures[0].1.keys();
    html! {
        article.card.verdict {
            h3 { b { (verdict.collective) } " " (verdict.title) }
            p.headline { (headline) }
            p.rest { (rest.join(" ")) }
            div.scroll tabindex="0" {
                table.strip {
                    thead { tr { td {} @for &bytes in sizes() { th { (format_bytes(bytes)) } } } }
                    tbody {
                        @for (metric, cells) in &verdict.figures {
                            tr { th scope="row" { (metric.name) } @for bytes in sizes() { (cell(cells.get(bytes))) } }
                        }
                    }
                }
            }
        }
    }
}

fn name(runs: &[SavedRun], series: &Series, says_place: bool) -> Markup {
    let place = series.place(runs);
    html! {
        (series.configuration.progress.describe())
        @if says_place && !place.is_empty() { span.faint { " · " (place) } }
        @if series.configuration.agent_on_host { span.faint { " · no DPU" } }
    }
}

fn charts(runs: &[SavedRun], collective: Collective) -> Markup {
    let all = Series::all(runs, collective);
    if all.is_empty() {
        return html! {};
    }
    let settings = distinct(all.iter().map(Series::setting).filter(|(_, fabric)| fabric.is_some()));
    let pen = |series: &Series| {
        // An MPI library uses none of outboard's fabrics, so its line gets the dashes of the first fabric of its run.
        let own = settings.iter().position(|&setting| setting == series.setting());
        let first = settings.iter().position(|&(run, _)| run == series.run_index);
        Pen::new(series.configuration.progress, own.or(first).unwrap_or(series.run_index))
    };
    let lines: Vec<(Pen, &Series)> = all.iter().map(|series| (pen(series), series)).collect();
    let says_place = settings.len() > 1 || runs.len() > 1;
    let metrics = CHARTS
        .into_iter()
        .filter(|metric| BenchCase::moves_data(collective) || metric.name != BANDWIDTH.name);
    html! {
        section {
            div.heading {
                h2 { (collective) span.faint { " in " (runs[0].buffers.describe()) } @if runs.iter().any(|run| run.emulated.is_some()) { " " span.missing { "emulated" } } }
                ul.legend {
                    @for (pen, series) in &lines { li { (PreEscaped(pen.swatch())) span { (name(runs, series, says_place)) } } }
                }
            }
            div.pairs {
                @for metric in metrics {
                    @if let Some(svg) = chart::draw(metric, &lines) {
                        figure.card {
                            figcaption { b { (metric.name) } span { (metric.meaning) } }
                            div role="img" aria-label={ (metric.name) " of " (collective) " against size" } { (PreEscaped(svg)) }
                        }
                    }
                }
            }
            details.card {
                summary { "The figures of " (collective) }
                div.scroll tabindex="0" { (figures(runs, &all, says_place)) }
            }
        }
    }
}

fn figures(runs: &[SavedRun], all: &[Series], says_place: bool) -> Markup {
    let mut sizes = distinct(all.iter().flat_map(|series| series.sizes.keys().copied()));
    sizes.sort_unstable();
    html! {
        table.figures {
            thead { tr { th { "Size" } th { "Configuration" } @for metric in CHARTS { th { (metric.name) } } th { "Algorithm" } } }
            @for bytes in sizes {
                tbody {
                    @for (row, series) in all.iter().filter(|series| series.sizes.contains_key(&bytes)).enumerate() {
                        tr {
                            th { @if row == 0 { (format_bytes(bytes)) } }
                            th scope="row" { (name(runs, series, says_place)) }
                            @for metric in CHARTS {
                                @if let Some(spread) = series.at(bytes, metric) {
                                    @let [least, median, most] = [spread.least, spread.median, spread.most].map(|value| metric.unit.format(value));
                                    td title={ "repeats: " (least) " to " (most) } { (median) }
                                } @else { td { "–" } }
                            }
                            td { (series.sizes[&bytes][0].algorithm.as_deref().unwrap_or("–")) }
                        }
                    }
                }
            }
        }
    }
}

fn method() -> Markup {
    let (least_pct, repeats) = (((series::MIN_RATIO - 1.0) * 100.0).round(), series::MIN_REPEATS);
    html! {
        section #method {
            h2 { "Method" }
            ul.card.method {
                li { b { "Repeats. " } "The configurations take turns at each size, and the whole sweep is repeated. A point is \
                    the median of the repeats, and its band runs from the least to the greatest. Within a repeat, a figure \
                    is the median over the iterations of the slowest rank. With under 100 iterations, as at large sizes, the \
                    99th percentile is the slowest one." }
                li { b { "Noise. " } "A configuration wins only if its median is at least " (least_pct) "% better and each of its "
                    (repeats) " or more repeats beats each of the other's. Against MPI, the rival is the better of the \
                    blocking and the non-blocking call." }
                li { b { "The step " } "decides whether offload wins. Its work is the same in every configuration of a run, and \
                    lasts about as long as the first configuration's collective. A program with nothing to overlap should go by the latency." }
                li { b { "Overlap and host CPU " } "are taken while the ranks sleep between post and wait." }
                li { b { "Results " } "are compared with a reference, whole, after every loop." }
            }
        }
    }
}
