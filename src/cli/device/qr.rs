//! Draws a QR code on a terminal.

use qrcode::{EcLevel, QrCode, render::unicode::Dense1x2};
use vpc_command_line::output;

/// The colours are set, since a scanner needs dark on light whatever the terminal's theme is.
const WHITE_ON_BLACK: &str = "\x1b[97;40m";
const RESET: &str = "\x1b[0m";
const USUAL_COLUMNS: usize = 80;

pub fn print(text: &str) -> anyhow::Result<()> {
    // A screen is not damaged, so the lowest correction will do, and gives the smallest code.
    let Ok(code) = QrCode::with_error_correction_level(text, EcLevel::L) else {
        output::note("The file has too many routes for a QR code: import the file itself.");
        return Ok(());
    };
    let drawing = code.render::<Dense1x2>().dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build();
    let rows = String::from_iter(drawing.lines().map(|row| format!("{WHITE_ON_BLACK}{row}{RESET}\n")));
    output::write(&format!("\n{rows}\n"))?;
    let columns = drawing.lines().next().map_or(0, |row| row.chars().count());
    if columns > USUAL_COLUMNS {
        output::note(&format!("The code needs a window of {columns} columns."));
    }
    Ok(())
}
