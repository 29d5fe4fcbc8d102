//! One figure against size, as SVG. No text of the user's goes into a chart.

use std::ops::Range;

use outboard_proto::format_bytes;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::prelude::*;

use super::series::{Metric, Unit};
use super::{BenchMode, Series, Spread};

/// Twice the displayed size, because `plotters` rounds coordinates to whole numbers.
const SIZE: (u32, u32) = (1080, 560);
const MOST_SIZE_LABELS: usize = 7;

/// How a series is drawn: the colour gives the progress mode, and the dashes the run and the fabric.
#[derive(Clone, Copy)]
pub struct Pen {
    mode: BenchMode,
    setting: usize,
}

impl Pen {
    pub fn new(mode: BenchMode, setting: usize) -> Self {
        Self { mode, setting }
    }

    /// Offload is blue, host modes are warm and plain MPI is grey, which colour-blind readers can tell apart too.
    fn style(self) -> ShapeStyle {
        let (colour, width) = match self.mode {
            BenchMode::Offload => (RGBColor(0x0b, 0x5c, 0xd5), 6),
            BenchMode::MpiLayer => (RGBColor(0x2b, 0xb3, 0xc9), 4),
            BenchMode::Host => (RGBColor(0xd5, 0x4a, 0x10), 4),
            BenchMode::Thread => (RGBColor(0xe8, 0xae, 0x1c), 4),
            BenchMode::Mpi => (RGBColor(0x37, 0x3d, 0x49), 4),
            BenchMode::MpiBlocking => (RGBColor(0x9a, 0xa1, 0xad), 4),
        };
        colour.stroke_width(width)
    }

    /// The length of a dash and of a gap.
    fn dashes(self) -> Option<(u32, u32)> {
        [None, Some((16, 10)), Some((4, 8)), Some((36, 12)), Some((8, 22))][self.setting % 5]
    }

    /// A sample of its line, for a legend.
    pub fn swatch(self) -> String {
        let mut svg = String::new();
        let (area, line) =
            (SVGBackend::with_string(&mut svg, (72, 24)).into_drawing_area(), [(0, 12), (72, 12)]);
        let drawn = match self.dashes() {
            Some((dash, gap)) => {
                area.draw(&plotters::element::DashedPathElement::new(line, dash, gap, self.style()))
            }
            None => area.draw(&PathElement::new(line, self.style())),
        };
        drawn.expect("a string can grow");
        drop(area);
        svg
    }
}

/// A scale with ticks at round values.
struct Axis {
    range: Range<f64>,
    ticks: Vec<f64>,
    is_log: bool,
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let scale = |value: f64| if self.is_log { value.ln() } else { value };
        let (start, end) = (scale(self.range.start), scale(self.range.end));
        let share = (scale(value.clamp(self.range.start, self.range.end)) - start) / (end - start);
        first + (share * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

/// The place of a size on the logarithmic axis. A barrier's size of 0 needs special handling, because it has no
/// logarithm.
fn position(bytes: u64) -> f64 {
    (bytes as f64).max(0.5)
}

impl Axis {
    /// Labels the sizes that were measured, from the largest down, as far as there is room.
    fn of_sizes(mut sizes: Vec<f64>) -> Self {
        sizes.sort_by(|a, b| b.total_cmp(a));
        let (least, most) = (sizes[sizes.len() - 1], sizes[0]);
        let room = (most / least).powf(1.0 / (MOST_SIZE_LABELS as f64 + 0.5));
        sizes.dedup_by(|smaller, kept| *kept / *smaller <= room);
        let margin = (most / least).powf(0.025).max(1.02);
        Self { range: least / margin..most * margin, ticks: sizes, is_log: true }
    }

    fn logarithmic(least: f64, most: f64) -> Self {
        let least = least.max(0.01);
        let range = least / 1.25..most.max(least) * 1.25;
        let decades = range.start.log10().floor() as i32..=range.end.log10().ceil() as i32;
        let ticks = |steps: &[f64]| -> Vec<f64> {
            let all =
                decades.clone().flat_map(|decade| steps.iter().map(move |step| step * 10f64.powi(decade)));
            all.filter(|tick| range.contains(tick)).collect()
        };
        let choices = [&[1.0][..], &[1.0, 3.0], &[1.0, 2.0, 5.0], &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0]].map(ticks);
        let ticks = choices.iter().find(|ticks| ticks.len() >= 4).unwrap_or(&choices[3]).clone();
        Self { range, ticks, is_log: true }
    }

    fn from_zero(most: f64) -> Self {
        let most = if most > 0.0 { most } else { 1.0 };
        let ticks = plotters::coord::types::RangedCoordf64::from(0.0..most * 1.05).key_points(7);
        Self { range: 0.0..most * 1.05, ticks, is_log: false }
    }
}

/// Lines through the medians, in bands from the least repeat to the greatest. `None` if there is nothing to draw.
pub fn draw(metric: &Metric, lines: &[(Pen, &Series)]) -> Option<String> {
    let mut lines: Vec<_> = lines.iter().map(|(pen, series)| (*pen, series.points(metric))).collect();
    // The line that is drawn last lies on top, and that should be offload's.
    lines.sort_by_key(|(pen, _)| pen.mode == BenchMode::Offload);
    let points = || lines.iter().flat_map(|(_, points)| points);
    // One slow repeat must not squeeze all the lines together, so bands may be cut off.
    let medians = Spread::of(points().map(|(_, spread)| spread.median).collect())?;
    let x = Axis::of_sizes(points().map(|(bytes, _)| position(*bytes)).collect());
    let y = match metric.unit {
        Unit::Microseconds => Axis::logarithmic(medians.least, medians.most),
        Unit::Times => Axis::logarithmic(medians.least.min(1.0), medians.most),
        Unit::Percent => Axis::from_zero(100.0),
        Unit::GigabytesPerSecond => Axis::from_zero(medians.most),
    };
    let mut svg = String::new();
    plot(&mut svg, metric.unit, x, y, &lines).expect("a string can grow");
    Some(svg)
}

fn plot(
    svg: &mut String,
    unit: Unit,
    x: Axis,
    y: Axis,
    lines: &[(Pen, Vec<(u64, Spread)>)],
) -> anyhow::Result<()> {
    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin_top(18)
        .margin_right(36)
        .x_label_area_size(54)
        .y_label_area_size(if unit == Unit::GigabytesPerSecond { 164 } else { 128 })
        .build_cartesian_2d(x, y)?;
    chart
        .configure_mesh()
        .bold_line_style(RGBColor(0xe6, 0xe9, 0xee).stroke_width(2))
        .axis_style(TRANSPARENT)
        .label_style(("sans-serif", 30).into_font().color(&RGBColor(0x55, 0x5d, 0x6b)))
        .set_all_tick_mark_size(8)
        .x_label_formatter(&|&bytes| format_bytes(bytes as u64))
        .y_label_formatter(&|&value| unit.format(value))
        .draw()?;
    let along = |points: &[(u64, Spread)], value: fn(&Spread) -> f64| -> Vec<(f64, f64)> {
        points.iter().map(|(bytes, spread)| (position(*bytes), value(spread))).collect()
    };
    for (pen, points) in lines {
        let mut band = along(points, |spread| spread.least);
        band.extend(along(points, |spread| spread.most).into_iter().rev());
        chart.draw_series([Polygon::new(band, pen.style().color.mix(0.09))])?;
    }
    for (pen, points) in lines {
        let medians = along(points, |spread| spread.median);
        match pen.dashes() {
            Some((dash, gap)) => {
                chart.draw_series(DashedLineSeries::new(medians.clone(), dash, gap, pen.style()))?
            }
            None => chart.draw_series(LineSeries::new(medians.clone(), pen.style()))?,
        };
        chart.draw_series(medians.iter().map(|&point| Circle::new(point, 7, pen.style().filled())))?;
        if pen.dashes().is_some() {
            chart.draw_series(medians.iter().map(|&point| Circle::new(point, 4, WHITE.filled())))?;
        }
    }
    Ok(area.present()?)
}
