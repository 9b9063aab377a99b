//! The plots, as SVG files. Each has a white ground of its own, so it reads the same on any page.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use super::report::Report;
use crate::figures::show;
use crate::job::load::{BASE, Load, Scenario};
use crate::rounds::{Measured, Row};

const WIDTH: u32 = 900;
const LEGEND_WIDTH: u32 = 200;
const HEADING_HEIGHT: u32 = 64;
const FONT: &str = "sans-serif";
const GREY: RGBColor = RGBColor(110, 110, 110);

/// The contenders that are drawn. One that runs over TCP has a dashed line.
const LINES: [(&str, RGBColor); 13] = [
    ("ringcall-shm", RGBColor(0, 90, 200)),
    ("ringcall-tcp", RGBColor(0, 90, 200)),
    ("ringcall-rdma", RGBColor(0, 90, 200)),
    ("ringcall-ucx-shm", RGBColor(0, 170, 160)),
    ("ringcall-ucx-tcp", RGBColor(0, 170, 160)),
    ("iceoryx2-shm", RGBColor(140, 70, 190)),
    ("tarpc-unix", RGBColor(230, 150, 0)),
    ("tarpc-tcp", RGBColor(230, 150, 0)),
    ("tonic-unix", RGBColor(200, 30, 60)),
    ("tonic-tcp", RGBColor(200, 30, 60)),
    ("floor-shm", GREY),
    ("floor-tcp", GREY),
    ("floor-pacer", BLACK),
];

type Point = (f64, f64);
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A logarithmic axis, with a label at each power of its base.
#[derive(Clone, Copy)]
struct Axis {
    title: &'static str,
    base: f64,
    label: fn(f64) -> String,
}

struct Panel {
    y: Axis,
    /// The points of each of the [`LINES`].
    lines: [Vec<Point>; LINES.len()],
}

struct Plot {
    file: &'static str,
    title: &'static str,
    note: &'static str,
    x: Axis,
    marks_points: bool,
    panels: Vec<Panel>,
}

pub(crate) fn draw(report: &Report, folder: &Path) -> Result<()> {
    let cells = &report.cells;
    let mut plots = vec![percentiles(cells), against_load(cells), against_size(cells)];
    plots.retain(|plot| plot.panels[0].lines.iter().any(|line| line.len() > 1));
    ensure!(
        !plots.is_empty(),
        "there is nothing to draw: run the suites small, messages or load"
    );
    std::fs::create_dir_all(folder)?;
    let label = report.host.label();
    let suffix = if label.is_empty() { "" } else { "-emulated" };
    for plot in plots {
        let path = folder.join(format!("{}{suffix}.svg", plot.file));
        plot.draw(&path, label)?;
        eprintln!("drew {}", path.display());
    }
    Ok(())
}

fn decimal(title: &'static str, label: fn(f64) -> String) -> Axis {
    let base = 10.0;
    Axis { title, base, label }
}

fn time(title: &'static str) -> Axis {
    decimal(title, |nanos| show("ns", nanos).replace("us", "µs"))
}

/// A panel of the points that the rows of these cells give.
fn panel<P: IntoIterator<Item = Point>>(
    y: Axis,
    cells: &[&Measured],
    points: impl Fn(Load, &Row) -> P,
) -> Panel {
    let line = |(name, _)| {
        let rows = cells.iter().filter_map(|c| Some((c.load, c.row(name)?)));
        let mut line: Vec<_> = rows.flat_map(|(load, row)| points(load, row)).collect();
        line.retain(|&(x, y)| x > 0.0 && y > 0.0);
        line.sort_by(|a, b| a.0.total_cmp(&b.0));
        line.dedup_by_key(|point| point.0);
        line
    };
    let lines = LINES.map(line);
    Panel { y, lines }
}

fn percentiles(cells: &[Measured]) -> Plot {
    let cells = Vec::from_iter(cells.iter().filter(|cell| cell.cell == "lone"));
    let points = |_, row: &Row| {
        let quantiles = row.quantiles.iter();
        Vec::from_iter(quantiles.map(|&(quantile, nanos)| (1.0 / (1.0 - quantile), nanos as f64)))
    };
    Plot {
        file: "latency-percentiles",
        title: "Round trip of a 32-byte call",
        note: "One call at a time; lower is better. tarpc and tonic sleep while they wait, and the others spin.",
        x: decimal("percentile", |odds| {
            format!("{}%", (100.0 - 100.0 / odds) as f32)
        }),
        marks_points: false,
        panels: vec![panel(time("round trip"), &cells, points)],
    }
}

fn against_load(cells: &[Measured]) -> Plot {
    let open = |cell: &&Measured| cell.load.scenario == Scenario::OpenLoop;
    let cells = Vec::from_iter(cells.iter().filter(open));
    let sum_of = |y, figures: &[&str]| {
        panel(y, &cells, |load, row| {
            let (rate, value) = (f64::from(load.rate), |name| row.overall.get(name));
            let sum: Option<f64> = figures.iter().map(|&name| value(name)).sum();
            (*value("calls_per_s")? >= 0.9 * rate).then_some((rate, sum?))
        })
    };
    let cpu = decimal("CPU of both sides", |percent| format!("{percent}%"));
    Plot {
        file: "latency-against-load",
        title: "Latency against load",
        note: "32-byte calls, timed from when each was due. A line ends where its contender falls behind. floor-pacer makes no calls.",
        x: decimal("calls due each second", |rate| show("per_s", rate)),
        marks_points: true,
        panels: vec![
            sum_of(time("median"), &["p50_ns"]),
            sum_of(time("99th percentile"), &["p99_ns"]),
            sum_of(cpu, &["cpu_of_client_percent", "cpu_of_server_percent"]),
        ],
    }
}

fn against_size(cells: &[Measured]) -> Plot {
    let sized = |cell: &&Measured| {
        let size = cell.load.size;
        ["small", "messages"].contains(&&*cell.suite) && cell.load == Load { size, ..BASE }
    };
    let cells = Vec::from_iter(cells.iter().filter(sized));
    let point = |load: Load, row: &Row| {
        let size = load.size as f64;
        Some((size, 1e9 * size / row.overall.get("p50_ns")?))
    };
    let y = decimal("payload echoed", |rate| show("per_s", rate) + "B/s");
    Plot {
        file: "throughput-against-size",
        title: "Throughput against size",
        note: "One echo at a time: its size over its median round trip; higher is better. The handler does not read the payload.",
        x: Axis {
            title: "size of the payload",
            base: 16.0,
            label: |size| show("bytes", size),
        },
        marks_points: true,
        panels: vec![panel(y, &cells, point)],
    }
}

impl Axis {
    /// The label at a place, if that is a whole power.
    fn label_at(self, place: f64) -> String {
        match (place - place.round()).abs() < 1e-6 {
            true => (self.label)(self.base.powi(place.round() as i32)),
            false => String::new(),
        }
    }
}

fn extent(places: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    places.clone().fold(f64::MAX, f64::min)..places.fold(f64::MIN, f64::max)
}

fn stroke<C: Clone>(name: &str, points: Vec<C>, colour: RGBColor) -> DashedPath<C> {
    let width = if name.starts_with("ringcall") { 3 } else { 2 };
    let (dash, gap) = if name.ends_with("tcp") {
        (7, 5)
    } else {
        (WIDTH, 0)
    };
    DashedPathElement::new(points, dash, gap, colour.stroke_width(width))
}

type DashedPath<C> = DashedPathElement<std::vec::IntoIter<C>, u32>;

impl Plot {
    fn draw(&self, path: &Path, label: &str) -> Result<()> {
        let count = self.panels.len();
        let height = HEADING_HEIGHT + 170 + 230 * count as u32;
        let page = SVGBackend::new(path, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let title = format!("{}{label}", self.title);
        page.draw(&Text::new(title, (20, 14), (FONT, 24)))?;
        page.draw(&Text::new(self.note, (20, 44), (FONT, 15)))?;
        let (_, body) = page.split_vertically(HEADING_HEIGHT);
        let (panels, legend) = body.split_horizontally(WIDTH - LEGEND_WIDTH);
        for (panel, area) in self.panels.iter().zip(panels.split_evenly((count, 1))) {
            self.draw_panel(panel, &area)?;
        }
        let lines = LINES.iter().zip(&self.panels[0].lines);
        let drawn = lines.filter(|(_, line)| !line.is_empty());
        for ((&(name, colour), _), y) in drawn.zip((24..).step_by(24)) {
            legend.draw(&stroke(name, vec![(4, y), (47, y)], colour))?;
            legend.draw(&Text::new(name, (56, y - 6), (FONT, 16)))?;
        }
        Ok(page.present()?)
    }

    fn draw_panel(&self, panel: &Panel, area: &Area) -> Result<()> {
        let place = |&(x, y): &Point| (x.log(self.x.base), y.log(panel.y.base));
        let all = panel.lines.iter().flatten().map(place);
        let (x, y) = (extent(all.clone().map(|p| p.0)), extent(all.map(|p| p.1)));
        let (x, y) = (
            x.start - 0.1..x.end + 0.1,
            y.start.floor() - 0.01..y.end.ceil() + 0.01,
        );
        let labels = |range: &Range<f64>| (range.end - range.start) as usize + 2;
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .x_label_area_size(46)
            .y_label_area_size(92)
            .build_cartesian_2d(x.clone(), y.clone())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style((FONT, 16))
            .x_desc(self.x.title)
            .y_desc(panel.y.title)
            .x_labels(labels(&x))
            .y_labels(labels(&y))
            .x_label_formatter(&|&place| self.x.label_at(place))
            .y_label_formatter(&|&place| panel.y.label_at(place))
            .draw()?;
        // ringcall's lines go on top.
        for (&(name, colour), line) in LINES.iter().zip(&panel.lines).rev() {
            let points = Vec::from_iter(line.iter().map(place));
            if self.marks_points {
                let mark = |&point| Circle::new(point, 4, colour.filled());
                chart.draw_series(points.iter().map(mark))?;
            }
            chart.draw_series([stroke(name, points, colour)])?;
        }
        Ok(())
    }
}
