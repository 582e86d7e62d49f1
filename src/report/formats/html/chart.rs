//! Charts. The drawing is an SVG that stretches and the text is HTML that does not, so both suit any width.

use maud::{Markup, html};

use crate::model::printable;

/// As many as the style sheet has colours.
pub const MAX_LINES: usize = 8;
const MAX_DOTS: usize = 100;
/// The drawing's own width and height.
const SPAN: f64 = 1000.0;

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Axis {
    logarithmic: bool,
    /// In rising order. The first and the last are the axis's ends.
    ticks: Vec<(f64, String)>,
}

impl Axis {
    pub fn with_ticks(ticks: Vec<(f64, String)>) -> Self {
        Self { logarithmic: false, ticks }
    }

    /// From 0, in at most four round steps.
    pub fn linear(values: impl Iterator<Item = f64>, show: impl Fn(f64) -> String) -> Self {
        let top = values.filter(|value| value.is_normal()).fold(0.0, f64::max);
        let top = if top > 0.0 { top } else { 1.0 };
        let decade = 10f64.powf((top / 4.0).log10().floor());
        let step = [1.0, 2.0, 5.0].map(|factor| factor * decade).into_iter().find(|step| step * 4.0 >= top);
        let step = step.unwrap_or(10.0 * decade);
        let ticks = (0..=((top / step).ceil() as u32).min(4)).map(|index| f64::from(index) * step);
        Self::with_ticks(ticks.map(|value| (value, show(value))).collect())
    }

    /// Over whole decades. Smaller values than a thousandth are drawn at the lower end.
    pub fn logarithmic(values: impl Iterator<Item = f64>, show: impl Fn(f64) -> String) -> Self {
        let decades = values.filter(|&value| value > 0.0).map(|value| value.log10().clamp(-3.0, 20.0));
        let (low, high) = decades.fold((20.0, -3.0), |(low, high): (f64, f64), at| (low.min(at), high.max(at)));
        let (low, high) = (low.min(high).floor() as i32, high.ceil() as i32);
        let stride = (high - low + 3).max(4) / 4;
        let ticks = (0..=(high - low + stride - 1).max(stride) / stride).map(|index| 10f64.powi(low + index * stride));
        Self { logarithmic: true, ticks: ticks.map(|value| (value, show(value))).collect() }
    }

    /// From 0 to 1.
    fn place(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        let [low, high] = [self.ticks.first(), self.ticks.last()].map(|tick| scale(tick.map_or(0.0, |tick| tick.0)));
        let place = (scale(value) - low) / (high - low);
        if place.is_nan() { 0.0 } else { place.clamp(0.0, 1.0) }
    }
}

pub fn xs(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().take(MAX_LINES).flat_map(|line| &line.points).map(|point| point.0)
}

pub fn ys(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().take(MAX_LINES).flat_map(|line| &line.points).map(|point| point.1)
}

/// Draws the first `MAX_LINES`, so the worst come first. Nothing when there is no point.
pub fn lines(title: &str, note: &str, (x, y): (Axis, Axis), lines: &[Line]) -> Markup {
    let drawn = &lines[..lines.len().min(MAX_LINES)];
    let at = |&(across, up): &(f64, f64)| format!("{:.0} {:.0}", x.place(across) * SPAN, (1.0 - y.place(up)) * SPAN);
    let grid: String = y.ticks.iter().map(|tick| format!("M0 {:.0}H{SPAN}", (1.0 - y.place(tick.0)) * SPAN)).collect();
    html! {
        @if xs(lines).next().is_some() { figure {
            figcaption { (title) }
            div.plot {
                svg viewBox={ "0 0 " (SPAN) " " (SPAN) } preserveAspectRatio="none" role="img" aria-label=(title) {
                    path.grid d=(grid) {}
                    @for (index, line) in drawn.iter().enumerate().filter(|(_, line)| !line.points.is_empty()) {
                        @let mut points = line.points.iter().map(at).collect::<Vec<_>>();
                        @let () = points.dedup();
                        g class={ "c" (index) } {
                            title { (printable(&line.name)) }
                            path d={ "M" (points.join("L")) } {}
                            @if points.len() <= MAX_DOTS { path.dots d={ "M" (points.join("h0M")) "h0" } {} }
                        }
                    }
                }
                @for (value, text) in &x.ticks {
                    span.x style=(format!("left:{:.1}%", x.place(*value) * 100.0)) { (printable(text)) }
                }
                @for (value, text) in &y.ticks {
                    span.y style=(format!("top:{:.1}%", (1.0 - y.place(*value)) * 100.0)) { (text) }
                }
            }
            (legend(drawn.iter().enumerate().map(|(index, line)| (format!("c{index}"), line.name.clone()))))
            p.note { (note) @if drawn.len() < lines.len() { " The worst " (drawn.len()) " of " (lines.len()) "." } }
        } }
    }
}

/// A colour's class and its meaning.
pub fn legend(entries: impl Iterator<Item = (String, String)>) -> Markup {
    html! { div.legend { @for (class, name) in entries { span { i class=(class) {} (printable(&name)) } } } }
}

/// A part of a strip, from 0 to 1.
pub struct Mark {
    pub from: f64,
    pub to: f64,
    pub class: &'static str,
    pub tip: String,
}

pub struct Strip {
    pub name: String,
    pub marks: Vec<Mark>,
    pub value: String,
}

/// Named horizontal strips on one scale. Nothing when there is none.
pub fn strips(title: &str, note: &str, strips: &[Strip]) -> Markup {
    /// So that the shortest mark still shows.
    const NARROWEST: f64 = 8.0;
    html! {
        @if !strips.is_empty() { figure {
            figcaption { (title) }
            div.strips { @for strip in strips {
                span { (printable(&strip.name)) }
                svg viewBox={ "0 0 " (SPAN) " 1" } preserveAspectRatio="none" { @for mark in &strip.marks {
                    rect class=(mark.class) x=(format!("{:.1}", (mark.from * SPAN).min(SPAN - NARROWEST)))
                        width=(format!("{:.1}", ((mark.to - mark.from) * SPAN).max(NARROWEST))) height="1" {
                        title { (mark.tip) }
                    }
                } }
                span { (strip.value) }
            } }
            p.note { (note) }
        } }
    }
}
