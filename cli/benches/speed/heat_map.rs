//! The patterns' cells, as a picture.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const TILE: (i32, i32) = (96, 44);
/// Where the first tile begins.
const CORNER: (i32, i32) = (120, 80);
/// The colour is deepest from this ratio on, and from its inverse.
const DEEPEST: f64 = 5.0;

pub struct Tile {
    pub row: String,
    pub bytes: u32,
    /// Our time over the peer's.
    pub ratio: f64,
}

/// White where the two are level, orange where we are slower, and blue where we are quicker.
fn colour(ratio: f64) -> RGBColor {
    let depth = ratio.log(DEEPEST).abs().min(1.0);
    let full = if ratio > 1.0 { [230.0, 97.0, 1.0] } else { [0.0, 114.0, 178.0] };
    let [red, green, blue] = full.map(|part| (255.0 + (part - 255.0) * depth) as u8);
    RGBColor(red, green, blue)
}

fn size(bytes: u32) -> String {
    let thousands = bytes.ilog(1024);
    format!("{} {}", bytes >> (10 * thousands), ["B", "KiB", "MiB", "GiB"][thousands as usize])
}

/// The `tiles` come row by row.
pub fn draw(tiles: &[Tile], path: &Path) -> Result<()> {
    let rows = Vec::from_iter(tiles.chunk_by(|a, b| a.row == b.row));
    let corner = |column: usize, row: usize| {
        (CORNER.0 + TILE.0 * column as i32, CORNER.1 + TILE.1 * row as i32)
    };
    let (right, bottom) = corner(rows[0].len(), rows.len());
    let page = SVGBackend::new(path, (right as u32 + 24, bottom as u32 + 16)).into_drawing_area();
    page.fill(&WHITE)?;
    let centred = Pos::new(HPos::Center, VPos::Center);
    let write = |text: &str, points: u32, at| {
        page.draw_text(text, &TextStyle::from(("sans-serif", points).into_font()).pos(centred), at)
    };
    write("Time of a step, over that of the better of ob1 and UCX", 20, (right / 2 + 12, 24))?;
    for (row, tiles) in rows.iter().enumerate() {
        write(&tiles[0].row, 16, (CORNER.0 / 2, corner(0, row).1 + TILE.1 / 2))?;
        for (column, Tile { bytes, ratio, .. }) in tiles.iter().enumerate() {
            let (x, y) = corner(column, row);
            let corners = [(x + 1, y + 1), (x + TILE.0 - 1, y + TILE.1 - 1)];
            page.draw(&Rectangle::new(corners, colour(*ratio).filled()))?;
            write(&format!("{ratio:.1}"), 17, (x + TILE.0 / 2, y + TILE.1 / 2))?;
            if row == 0 {
                write(&size(*bytes), 16, (x + TILE.0 / 2, y - 16))?;
            }
        }
    }
    Ok(page.present()?)
}
