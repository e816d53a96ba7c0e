//! The ratios as bars on a logarithmic scale, in SVG.

use super::report::{Report, shown};

const WIDTH: f64 = 820.0;
const TOP: f64 = 56.0;
const LINE: f64 = 26.0;
/// Where a ratio of 1 is, and how far a tenfold one is from it.
const LEVEL: f64 = 660.0;
const DECADE: f64 = 150.0;

fn place(ratio: f64) -> f64 {
    LEVEL + ratio.clamp(0.01, 8.0).log10() * DECADE
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
}

pub fn draw(report: &Report) -> String {
    let bars =
        report.rows.iter().filter_map(|one| Some((one.row.label?, one.row.beside?, one.ratio?)));
    let bottom = TOP + LINE * bars.clone().count() as f64;
    let height = bottom + 12.0;
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#24292f">"##
        ),
        r##"<rect width="100%" height="100%" fill="#fff"/>"##.to_owned(),
        text(
            12.0,
            22.0,
            "start",
            "Sandkeep's time or size, divided by its peer's. Left of 1 is better.",
        ),
    ];
    for tick in [0.01, 0.1, 1.0, 5.0] {
        let (x, colour) = (place(tick), if tick == 1.0 { "#57606a" } else { "#d8dee4" });
        parts.push(format!(r#"<path d="M{x:.0} {TOP}V{bottom}" stroke="{colour}"/>"#));
        parts.push(text(x, TOP - 8.0, "middle", &tick.to_string()));
    }
    for (number, (label, peer, ratio)) in bars.enumerate() {
        let (x, y) = (place(ratio), TOP + LINE * (number as f64 + 0.5));
        let (colour, anchor, gap) =
            if ratio < 1.0 { ("#1a7f64", "end", -6.0) } else { ("#b35900", "start", 6.0) };
        parts.extend([
            text(12.0, y + 4.0, "start", &format!("{label} / {}", peer.replace('`', ""))),
            format!(r#"<path d="M{LEVEL} {y:.0}H{x:.0}" stroke="{colour}" stroke-width="16"/>"#),
            text(x + gap, y + 4.0, anchor, &shown(ratio)),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}
