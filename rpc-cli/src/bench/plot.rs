//! Draws latency against percentile, as SVG.

use plotters::prelude::*;

use super::load::Measured;
use crate::output::time;

/// The nines of the last percentile that is drawn: 99.99%.
const NINES: u32 = 4;
const POINTS_PER_NINE: u32 = 50;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];

pub(super) fn draw(
    title: &str,
    results: &[Measured],
) -> Result<String, Box<dyn std::error::Error>> {
    const CHART: u32 = 760;
    let curves: Vec<_> = results.iter().map(curve).collect();
    let decades = || curves.iter().flatten().map(|(_, decade)| *decade);
    let low = decades().fold(f64::MAX, f64::min).floor();
    let high = decades().fold(low, f64::max).floor() + 1.0;

    let mut svg = String::new();
    let height = (90 + 22 * results.len() as u32).max(540);
    let page = SVGBackend::with_string(&mut svg, (CHART + 200, height)).into_drawing_area();
    page.fill(&WHITE)?;
    let (left, legend) = page.split_horizontally(CHART);
    let font = |size| ("sans-serif", size).into_font();
    let mut chart = ChartBuilder::on(&left)
        .caption(format!("Echo to {title}"), font(22))
        .margin(24)
        .x_label_area_size(50)
        .y_label_area_size(80)
        .build_cartesian_2d(0.0..f64::from(NINES), low..high)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(font(16))
        .x_desc("percentile")
        .x_labels(NINES as usize + 1)
        .x_label_formatter(&|nines| {
            let decimals = (*nines as usize).saturating_sub(2);
            format!("{:.decimals$}%", 100.0 * share(*nines))
        })
        .y_desc("round trip")
        .y_labels((high - low) as usize + 1)
        .y_label_formatter(&|decade| {
            time(10_f64.powf(*decade).round() as u64)
                .replace(".00 ", " ")
                .replace(".0 ", " ")
        })
        .draw()?;

    for (row, (measured, curve)) in (0..).zip(results.iter().zip(curves)) {
        let (round, colour) = (row as usize / COLOURS.len(), row as usize % COLOURS.len());
        let stroke = COLOURS[colour].stroke_width([2, 1, 4][round % 3]);
        chart.draw_series(LineSeries::new(curve, stroke))?;
        let y = 70 + 22 * row;
        legend.draw(&PathElement::new([(0, y), (24, y)], stroke))?;
        legend.draw(&Text::new(measured.load.to_string(), (32, y - 6), font(16)))?;
    }
    page.present()?;
    drop((chart, left, legend, page));
    Ok(svg)
}

fn share(nines: f64) -> f64 {
    1.0 - 0.1_f64.powf(nines)
}

/// Nines, and the logarithm of the latency, for as far as there are calls to tell them.
fn curve(measured: &Measured) -> Vec<(f64, f64)> {
    let latencies = &measured.latencies;
    let known = (latencies.calls() as f64).log10();
    (0..=NINES * POINTS_PER_NINE)
        .map(|step| f64::from(step) / f64::from(POINTS_PER_NINE))
        .take_while(|nines| *nines <= known)
        .map(|nines| (nines, (latencies.at(share(nines)).max(1) as f64).log10()))
        .collect()
}
