//! The advice as one HTML page.

use maud::{Markup, PreEscaped, html};
use outboard_mpi_formats::Route;

use super::advice::{Advice, RowAdvice, SHOWN_ROWS, duration, own_seconds};
use crate::report::document;
use crate::words::plural;

pub fn html(advice: &Advice) -> String {
    let (command, rewrites) = (advice.profile.command.join(" "), advice.rewrites());
    let body = html! {
        header {
            div {
                h1 { "Would this job gain from offload?" }
                p.outline { b { code { (command) } } " · " (advice.outline()) }
            }
        }
        main {
            section {
                ul.caveats { @for caveat in advice.caveats() { li { (caveat) } } }
                div.card {
                    p.headline { (advice.headline()) }
                    dl.amounts { @for (words, amount) in advice.figures() { dt { (words) } dd { (amount) } } }
                }
            }
            section { h2 { "Where the time goes" } div.card { (whole_job(advice)) } }
            @if !advice.rows.is_empty() { section { h2 { "The collectives" } div.card { (table(advice)) } } }
            @if !rewrites.is_empty() {
                section {
                    h2 { "Worth making non-blocking" }
                    ul.card.method { @for sentence in rewrites { li { (sentence) } } }
                }
            }
            section { h2 { "Rules for this job" } div.card { pre { (advice.rules()) } } }
        }
    };
    document(&format!("outboard advise: {command}"), PreEscaped(include_str!("page.css")), body)
}

/// A part of a bar, as wide as `seconds` is of `whole`.
fn segment(class: &str, seconds: f64, whole: f64) -> Markup {
    html! { span class=(class) style=(format!("width: {:.2}%", 100.0 * seconds / whole.max(f64::MIN_POSITIVE))) {} }
}

fn whole_job(advice: &Advice) -> Markup {
    let times = advice.breakdown();
    let parts = [
        ("offloadable", "Collectives that could be offloaded", times.offloadable),
        ("offloaded", "Collectives that were offloaded", times.offloaded),
        ("unsupported", "Collectives that cannot be offloaded", times.unsupported),
        ("late", "Waiting for late ranks", times.late),
        ("outside", "Computing and all other MPI calls", times.outside),
    ];
    let whole: f64 = parts.iter().map(|part| part.2).sum();
    html! {
        div.bar.whole role="img" aria-label="The job's time, divided as in the list below" {
            @for (class, _, seconds) in parts { (segment(class, seconds, whole)) }
        }
        ul.legend {
            @for (class, words, seconds) in parts.into_iter().filter(|part| part.2 > 0.0) {
                li { span class={ "swatch " (class) } {} (words) b { (advice.amount(seconds)) } }
            }
        }
    }
}

fn table(advice: &Advice) -> Markup {
    let longest = advice.rows[0].row.seconds;
    let bar = |one: &RowAdvice| {
        let class = match one.row.route {
            Route::Passed => "offloadable",
            Route::Offloaded => "offloaded",
            Route::Unsupported => "unsupported",
        };
        html! { div.bar { (segment(class, own_seconds(one.row), longest)) (segment("late", one.row.late_seconds, longest)) } }
    };
    html! {
        div.scroll {
            table.calls {
                thead {
                    tr {
                        th { "Call" } th {}
                        @for title in ["Of the job", "Size", "Ranks", "Calls", "Each", "Post to wait", "Saves"] { th { (title) } }
                    }
                }
                tbody {
                    @for (one, &saved) in advice.rows.iter().zip(&advice.forecasts[0].savings).take(SHOWN_ROWS) {
                        @let row = one.row;
                        tr {
                            th scope="row" {
                                b { (row.form.call_name(row.collective)) }
                                @for (name, site) in one.sites.iter().zip(&row.sites) {
                                    div.faint { (name) @if row.sites.len() > 1 { (format!(", {:.0}%", 100.0 * site.share)) } }
                                }
                                @if let Some(remark) = one.remark() { div.faint { (remark) } }
                            }
                            td.picture { (bar(one)) }
                            td { (advice.percent(row.seconds)) }
                            td { (one.size()) }
                            td { (row.comm_size) }
                            td { (row.calls) }
                            td { (duration(row.seconds / row.calls as f64)) }
                            td { @if row.between_seconds > 0.0 { (duration(row.between_seconds / row.calls as f64)) } }
                            td { (advice.percent(saved)) }
                        }
                    }
                }
            }
        }
        p.key {
            "Calls are counted over all ranks. The saving is " (advice.forecasts[0].predictor.label) "."
            @if advice.rows.len() > SHOWN_ROWS { " Left out: " (plural(advice.rows.len() - SHOWN_ROWS, "shorter row")) "." }
        }
    }
}
